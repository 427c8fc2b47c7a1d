# A lean script on two ranks, stopped inside an accumulation window.
script: lean
model: {_target_: toys.models.Net, noisy: true, double: true}
data:
  train: {_target_: toys.data.Points, size: 36, noisy: true, double: true}
  val: {_target_: toys.data.Points, size: 11, seed: 1, double: true}
  batch_size: 4
  workers: 1
  batch_transform: {_ref_: toys.recipes.jitter}
epochs: 3
optimizer:
  type: AdamW
  lr: 0.01
  paramwise: {norm_decay_mult: 0, layer_decay: {rate: 0.5, layers: [body.0, body.2]}}
lr_schedule:
  scheduler: {_target_: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts, T_0: 4}
  every: 1 iter
accumulate: 3
grad_clip: 1
hooks: [{type: ema, momentum: 0.3, buffers: true}]
eval: {type: [loss, accuracy], save_best: loss}
checkpoint: {keep: 1}
log: 2 iters
