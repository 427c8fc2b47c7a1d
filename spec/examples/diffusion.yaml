# A tiny diffusion model. Its samples go to visuals/samples/ in the work folder.
script: plain
model: {_target_: examples.diffusion.Denoiser, width: 256}
forward: loss_dict
data: {train: {_target_: examples.diffusion.digits}, batch_size: 32}

epochs: 40
optimizer: {type: AdamW, lr: 3e-3}
hooks:
  - {type: ema, momentum: 0.005}
  - {_target_: examples.diffusion.LogSamples}
