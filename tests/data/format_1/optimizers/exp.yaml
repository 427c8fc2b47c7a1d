# Two ranks, and two optimizers that take turns, stopped inside a window.
model: {_target_: toys.models.Net, noisy: true, double: true}
data:
  train: {_target_: toys.data.Points, size: 36, noisy: true, double: true}
  val: {_target_: toys.data.Points, size: 11, seed: 1, double: true}
  batch_size: 4
epochs: 2
optimizers:
  head: {type: SGD, lr: 0.05, momentum: 0.9, loss: {_ref_: toys.models.head_loss}, every: 2 iters}
  body: {type: AdamW, lr: 0.01, loss: {_ref_: toys.models.body_loss}}
accumulate: 3
eval: accuracy
checkpoint: {keep: 1}
