# One process, stopped in the second evaluation.
model: {_target_: toys.models.Net, noisy: true, double: true}
data:
  train: {_target_: toys.data.Points, size: 36, noisy: true, double: true}
  val: {_target_: toys.data.Points, size: 11, seed: 1, double: true}
  batch_size: 4
epochs: 3
optimizer: {type: AdamW, lr: 0.01}
lr_schedule: {policy: CosineAnnealing, by_epoch: false}
eval: {type: loss, save_best: loss}
checkpoint: {keep: 1}
hooks: [{type: ema, momentum: 0.3}, {type: early_stopping, patience: 9}]
