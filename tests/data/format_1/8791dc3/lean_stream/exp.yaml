# A lean script on two ranks, whose stream shares itself out.
script: lean
model: {_target_: toys.models.Net, noisy: true}
data:
  train: {_target_: toys.data.OwnPart, size: 24}
  split: dataset
  batch_size: 4
iters: 8
optimizer: {type: SGD, lr: 0.05}
checkpoint: {every: 8 iters, keep: 1}
log: 2 iters
