# yaml-language-server: $schema=specgen.schema.json
# The line above lets an editor complete these keys and describe them.

# A script to read whole. `full` also saves on a signal, and takes every key.
script: plain

# `_target_` names any importable Python, and the other keys are its arguments.
# A causal language model of Hugging Face fits here as it is.
model: {_target_: model.ByteModel, width: 96}

# model(input_ids=..., labels=...) returns the mean loss of the labels that count.
forward: loss_dict

data:
  train: {_target_: dataset.Paragraphs, length: 64}
  val: {type: holdout, fraction: 0.1, group: topics}  # No topic is on both sides.
  collate: {_ref_: dataset.pad}
  batch_size: 16  # per device

epochs: 3
optimizer: {type: AdamW, lr: 1e-2}
lr_schedule: {policy: CosineAnnealing, by_epoch: false}

# Two batches make one update, in which each token weighs the same.
accumulate: 2
weigh_by: labels

# Scores data.val after each epoch, and keeps the best weights as best.pth.
eval: {type: perplexity, save_best: perplexity}
