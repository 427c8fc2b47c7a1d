# A second checkpoint hook. mmcv's interval of 500 counts epochs; here the unit is written.
extends: non_dist_workflow.yaml
vars: {extra_every: 500}
hooks:
  - {type: checkpoint, every: "${extra_every} iters"}
