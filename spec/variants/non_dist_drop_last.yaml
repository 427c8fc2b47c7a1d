# Drops each epoch's incomplete batch.
extends: non_dist_gpu_list.yaml
data: {drop_last: true}
