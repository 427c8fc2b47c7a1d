# Mixed precision, with mmcv's fixed loss scale.
extends: non_dist.yaml
fp16: {loss_scale: 512}
