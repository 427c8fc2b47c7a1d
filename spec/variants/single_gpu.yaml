# One device, and the caller's own sampler and collate function.
extends: _base.yaml
dist: none
gpus: 1
data:
  sampler: {_target_: examples.shapes.EveryOther}
  collate: {_ref_: examples.shapes.collate_mirrored}
