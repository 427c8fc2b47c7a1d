# Two ranks, stopped in mid-epoch, with a hook's state, its buffer and a val phase.
model: {_target_: toys.models.Net, noisy: true, double: true}
data:
  train: {_target_: toys.data.Points, size: 36, noisy: true, double: true}
  val: {_target_: toys.data.Points, size: 11, seed: 1, double: true}
  batch_size: 4
epochs: 2
workflow: [[train, 1], [val, 1]]
optimizer: {type: SGD, lr: 0.05, momentum: 0.9}
checkpoint: {keep: 1}
log: 2 iters
hooks: [{_target_: toys.hooks.Drifting}, {_target_: toys.hooks.Legacy, priority: LOW}]
