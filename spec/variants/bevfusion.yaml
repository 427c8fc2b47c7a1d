# DDP under torchrun, else one device. The dataset is told each epoch, in the workers too.
extends: _base.yaml
model: {_target_: examples.shape_models.Fusion}
data:
  train: {_target_: examples.shapes.FadingNoise, count: 50, clean_from: 2}
  val_batch_size: 1
  workers: 1
dist: {mode: ddp, broadcast_buffers: false, find_unused_parameters: true}
fp16: {loss_scale: {init_scale: 512}}
accumulate: 2
momentum_schedule: cyclic
hooks: [set_epoch, {_target_: examples.shape_models.WeightNorm}]
eval: {type: accuracy, every: 1 epoch}
