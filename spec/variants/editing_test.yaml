# Trains nothing, and needs `--test CHECKPOINT`. Writes the 8-way ensemble's images.
script: plain
model: {_target_: examples.shape_models.Restorer}
data:
  test: {_target_: examples.shapes.Blurred, count: 3, seed: 2}
eval: {ensemble: true}
