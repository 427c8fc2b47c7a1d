# Three ranks, stopped inside an accumulation window, with losses not yet logged.
model: {_target_: toys.models.Net, noisy: true, double: true}
data:
  train: {_target_: toys.data.Points, size: 36, noisy: true, double: true}
  val: {_target_: toys.data.Points, size: 11, seed: 1, double: true}
  batch_size: 4
epochs: 3
optimizer: {type: SGD, lr: 0.05, momentum: 0.9}
lr_schedule: {policy: step, step: [2], warmup: linear, warmup_iters: 3}
accumulate: 3
fp16: {loss_scale: {init_scale: 64, growth_interval: 1}}
eval: {type: [loss, accuracy], save_best: loss}
checkpoint: {keep: 1}
log: 2 iters
hooks: [{type: ema, momentum: 0.3}]
