# Batches of clips, with five dimensions. `batch_size` is mmaction's `videos_per_gpu`.
extends: non_dist_plain_optimizer.yaml
model: {video: true}
data:
  train: {_target_: examples.shapes.Clips, count: 24}
  val: null
  batch_size: 2
