# The optimizer comes straight from its settings.
extends: non_dist.yaml
optimizer: {paramwise: null}
