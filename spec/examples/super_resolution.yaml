# 2x super-resolution. The untrained model is bicubic, so `start: 0` logs the baseline.
script: plain
vars: {iters: 3000}

model: {_target_: examples.super_resolution.Upscaler, width: 32}
loss: {_target_: torch.nn.L1Loss}
data:
  train:
    _target_: examples.super_resolution.Patches
    names: [astronaut, rocket, brick, grass, gravel, immunohistochemistry, text]
    size: 24
    per_photograph: 1600
  val:
    _target_: examples.super_resolution.Photographs
    names: [camera, chelsea, coffee, coins]
  batch_size: 16
  val_batch_size: 1

iters: ${iters}
optimizer: {type: Adam, lr: 3e-3}
lr_schedule: {policy: CosineAnnealing}
log: 250 iters
checkpoint: 1000 iters
eval:
  type: [psnr, ssim]
  start: 0
  every: 1000 iters
  crop_border: 2
  ensemble: true
  save_images: true
