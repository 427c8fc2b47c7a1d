# An explicit list of device ids.
extends: non_dist.yaml
gpus: [1, 2, 3]
