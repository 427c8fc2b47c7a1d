# yaml-language-server: $schema=specgen.schema.json
# The line above lets an editor complete these keys and describe them.

# A script to read whole. `full` also saves on a signal, and takes every key.
script: plain

# `_target_` names any importable Python, and the other keys are its arguments.
model: {_target_: model.SmallNet, num_classes: 3, width: 16}

data:
  # A sample is (image, label). Put your own datasets here.
  train: {_target_: dataset.Shapes, size: 1024, seed: 0}
  val: {_target_: dataset.Shapes, size: 256, seed: 1}
  batch_size: 32  # per device

# Each var becomes a flag of the script: --lr.
vars: {lr: 1e-2}

epochs: 5
optimizer: {type: AdamW, lr: "${lr}", weight_decay: 0.05}
lr_schedule: {policy: CosineAnnealing, by_epoch: false, warmup: linear, warmup_iters: 20}

# Scores data.val after each epoch, and keeps the best weights as best.pth.
eval: {type: accuracy, save_best: top1}

# Switch one on, and `specgen render classification.yaml --check` shows the new lines.
# fp16: true
# accumulate: 2
# hooks: [{type: ema}]
