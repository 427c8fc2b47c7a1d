# yaml-language-server: $schema=specgen.schema.json
# The line above lets an editor complete these keys and describe them.

# A script to read whole. `full` also saves on a signal, and takes every key.
script: plain

# Each var becomes a flag of the script: --noise.
vars: {noise: 0.1}

# `_target_` names any importable Python, and the other keys are its arguments.
model: {_target_: model.Denoiser, width: 16}
loss: {_target_: torch.nn.L1Loss}

data:
  # A sample is (damaged image, clean image). Put your own datasets here.
  train: {_target_: dataset.NoisyWaves, size: 1024, noise: "${noise}", seed: 0}
  val: {_target_: dataset.NoisyWaves, size: 32, noise: "${noise}", seed: 1}
  batch_size: 8  # per device

# The length is in batches here; `epochs` counts passes over the data.
iters: 300
optimizer: {type: Adam, lr: 3e-3}
lr_schedule: {policy: CosineAnnealing, min_lr: 1e-5}

# The noisy images themselves score 20 dB. `save_images: 4` would write some
# results into eval_visuals/.
eval: {type: [psnr, ssim], every: 100 iters, save_best: psnr}
checkpoint: {every: 100 iters, keep: 2}
