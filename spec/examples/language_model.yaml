# Fine-tunes distilgpt2 on the language reference that comes with Python.
script: plain
vars: {base: distilbert/distilgpt2, per_topic: 4}

model: {_target_: transformers.AutoModelForCausalLM.from_pretrained, _args_: ["${base}"]}
forward: loss_dict
activation_checkpointing: GPT2Block
data:
  train: {_target_: examples.python_reference.Paragraphs, tokenizer: "${base}", per_topic: "${per_topic}", length: 64}
  val: {type: holdout, fraction: 0.2, group: topics}
  collate: {_ref_: examples.python_reference.pad}
  batch_size: 4

epochs: 1
accumulate: 2
weigh_by: labels
optimizer: {type: AdamW, lr: 1e-4}
lr_schedule: {policy: LinearAnnealing, by_epoch: false}
eval: {type: perplexity, start: 0}
