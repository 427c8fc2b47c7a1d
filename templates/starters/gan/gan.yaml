# yaml-language-server: $schema=specgen.schema.json
# The line above lets an editor complete these keys and describe them.

# A script to read whole. `full` also saves on a signal, and takes every key.
script: plain

# `_target_` names any importable Python, and the other keys are its arguments.
model: {_target_: model.Gan, latent: 16, width: 128}

data:
  # A sample is an image. Put your own datasets here.
  train: {_target_: dataset.Spots, size: 2048, seed: 0}
  val: {_target_: dataset.Spots, size: 256, seed: 1}
  batch_size: 64  # per device

iters: 1500

# One optimizer for each sub-module of the model. They take turns in this order,
# each with its own loss: `_ref_` names a function of (model, batch).
optimizers:
  discriminator:
    type: Adam
    lr: 2e-3
    betas: [0.5, 0.999]
    loss: {_ref_: model.discriminator_loss}
  generator:
    type: Adam
    lr: 1e-3
    betas: [0.5, 0.999]
    loss: {_ref_: model.generator_loss}
lr_schedule: {policy: LinearAnnealing, min_lr_ratio: 0.1}

# Your own metric: `predict` makes (predictions, targets), and `type` scores them.
eval:
  predict: {_ref_: model.sample}
  type: {_ref_: model.nearest_distances}
  every: 500 iters
checkpoint: {every: 500 iters}
log: {every: 100 iters}
