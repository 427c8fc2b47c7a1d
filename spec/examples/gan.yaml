script: plain
model: {_target_: examples.gan.DigitGan}
data:
  train: {_target_: examples.digits.Digits, train: true}
  batch_size: 64

epochs: 150
optimizers:
  discriminator:
    type: Adam
    lr: 1e-3
    betas: [0.5, 0.999]
    loss: {_ref_: examples.gan.discriminator_loss}
  generator:
    type: Adam
    lr: 1e-3
    betas: [0.5, 0.999]
    loss: {_ref_: examples.gan.generator_loss}
hooks:
  - {type: visual, names: [real, fake], every: 25 epochs}
checkpoint: 25 epochs
log: 5 epochs
