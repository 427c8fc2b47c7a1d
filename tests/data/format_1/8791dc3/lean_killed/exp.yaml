# A lean script, killed outright after it had logged past its checkpoint.
script: lean
model: {_target_: toys.models.Net, noisy: true, double: true}
loss: {_target_: toys.recipes.Tempered}
freeze: {names: body.2, until: 2 epochs, eval: true}
data:
  train: {_target_: toys.data.Points, size: 36, noisy: true, double: true}
  val: {_target_: toys.data.Points, size: 11, seed: 1, double: true}
  batch_size: 4
epochs: 4
optimizer: {type: SGD, lr: 0.05, momentum: 0.9, include_loss: true}
lr_schedule: {policy: plateau, patience: 0, metric: top1, factor: 0.5}
hooks: [{type: early_stopping, patience: 4}]
eval: accuracy
checkpoint: {keep: 1}
log: 2 iters
