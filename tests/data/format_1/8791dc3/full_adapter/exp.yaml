# A full script on three ranks, whose checkpoints leave the frozen weights out.
script: full
model: {_target_: toys.models.Net, noisy: true, double: true}
freeze: body.0
data:
  train: {_target_: toys.data.Points, size: 36, noisy: true, double: true}
  val: {_target_: toys.data.Points, size: 11, seed: 1, double: true}
  batch_size: 4
  reseed: {_ref_: toys.streams.reseed}
epochs: 3
optimizer: {type: Adam, lr: 0.01}
lr_schedule:
  - {policy: linear, start_factor: 0.1, unit: iters, end: 3}
  - {policy: CosineAnnealing, begin: 1}
hooks: [{type: ema, momentum: 0.3, ramp: exp, gamma: 4, copies: 1}, {_target_: toys.recipes.AfterEvaluation}]
eval: {type: [accuracy, confusion], save_best: top1}
checkpoint: {keep: 1, trainable_only: true}
log: 2 iters
