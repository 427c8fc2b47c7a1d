# What the editing variants share: the model steps an optimizer per sub-module.
script: plain
model: {_target_: examples.shape_models.Restorer}
forward: train_step
data:
  train: {_target_: examples.shapes.Blurred, count: 48}
  val: {_target_: examples.shapes.Blurred, count: 3, seed: 1}
  batch_size: 4
optimizers:
  generator: {type: Adam, lr: 5e-3}
  discriminator: {type: Adam, lr: 1e-3}
eval: {type: [psnr, ssim], every: 10 iters}
log: 5 iters
