# Two ranks on an iterable dataset that has a state, stopped in its second pass.
model: {_target_: toys.models.Net, noisy: true}
data:
  train: {_target_: toys.data.StatefulStream}
  batch_size: 4
iters: 8
optimizer: {type: SGD, lr: 0.05}
checkpoint: {every: 8 iters, keep: 1}
log: 2 iters
