# What the two scripts of `make test-gpu` share.
script: plain
model: {_target_: examples.synthetic.ProbeNet}
data:
  train: {_target_: examples.synthetic.NoisyColours, size: 320}
  val: {_target_: examples.synthetic.NoisyColours, size: 64}
  batch_size: 16
  workers: 1

epochs: 2
optimizer: {type: AdamW, lr: 2e-2}
grad_clip: 5
channels_last: true
eval: accuracy
log: 10 iters
