# What the variants share. Replace the model and the data with your own.
script: plain
model: {_target_: examples.shape_models.Classifier}
data:
  train: {_target_: examples.shapes.Shapes, count: 50}
  val: {_target_: examples.shapes.Shapes, count: 13, seed: 1}
  batch_size: 4
epochs: 3
optimizer:
  type: SGD
  lr: 0.05
  momentum: 0.9
  weight_decay: 1e-4
  paramwise: {bias_lr_mult: 2, norm_decay_mult: 0}
lr_schedule: {policy: step, step: [2], warmup: linear, warmup_iters: 5}
grad_clip: 35
log: 5 iters
