# DataParallel, with batch and workers per GPU, a batch_processor and per-parameter rules.
extends: _base.yaml
dist: dp
gpus: 2
data: {workers: 1}
forward: {_ref_: examples.shape_models.batch_processor}
