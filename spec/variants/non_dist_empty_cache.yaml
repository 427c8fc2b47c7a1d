# Frees the GPU cache before and after each epoch.
extends: non_dist.yaml
hooks:
  - {type: empty_cache, at: [before_epoch, after_epoch], priority: VERY_LOW}
