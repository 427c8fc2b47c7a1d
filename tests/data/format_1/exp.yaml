# `work/` is this spec on two ranks, stopped at iteration 5, inside a window.
model: {_target_: toys.models.Net, noisy: true, double: true}
data:
  train: {_target_: toys.data.Points, noisy: true, double: true}
  val: {_target_: toys.data.Points, size: 11, seed: 1, double: true}
  batch_size: 4
epochs: 3
optimizer: {type: AdamW, lr: 0.01, paramwise: {norm_decay_mult: 0}}
lr_schedule: {policy: CosineAnnealing, by_epoch: false, warmup: linear, warmup_iters: 2}
accumulate: 3
grad_clip: 1
fp16: true
eval: {type: loss, save_best: loss}
checkpoint: {keep: 1}
log: 2 iters
hooks:
  - {type: ema, momentum: 0.3}
  - {type: early_stopping, patience: 9}
  - {_target_: toys.hooks.Drifting}
