# What the detection variants share.
extends: _base.yaml
model: {_target_: examples.shape_detectors.Detector}
forward: loss_dict
data:
  train: {_target_: examples.shapes.Boxes, count: 48}
  val: {_target_: examples.shapes.Boxes, count: 13, seed: 1}
  group_by: aspect_ratio
dist: ddp
gpus: 2
