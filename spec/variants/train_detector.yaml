# mmdetection 2.x. For its iteration runner, write `epochs: null` and `iters: N`.
extends: _detection.yaml
forward: train_step
gpus: [0, 1]
data: {workers: 1, persistent_workers: true}
momentum_schedule: cyclic
hooks: [{_target_: examples.shape_models.WeightNorm}]
checkpoint: {meta: {exp_name: train_detector, CLASSES: [red, green, blue]}}
eval: coco
