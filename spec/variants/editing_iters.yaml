# By iterations, with images. A named checkpoint is resumed without optimizer state.
extends: _editing.yaml
iters: 30
checkpoint: 10 iters
resume: {optimizer: false}
eval: {save_images: true}
hooks:
  - {type: visual, names: [blurred, output, sharp], every: 10 iters}
