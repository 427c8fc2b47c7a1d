# A train phase and a val phase, each with its own data, in fp16.
extends: non_dist_fp16.yaml
workflow: [[train, 1], [val, 1]]
