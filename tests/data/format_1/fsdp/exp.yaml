# Two ranks under FSDP2, stopped inside a window.
model: {_target_: toys.models.Net, noisy: true, double: true}
data:
  train: {_target_: toys.data.Points, size: 36, noisy: true, double: true}
  val: {_target_: toys.data.Points, size: 11, seed: 1, double: true}
  batch_size: 4
epochs: 2
optimizer: {type: AdamW, lr: 0.01}
dist: {mode: fsdp, shard: [Linear]}
accumulate: 2
eval: {type: loss, save_best: loss}
checkpoint: {keep: 1}
log: 2 iters
hooks: [{type: ema, momentum: 0.3}]
