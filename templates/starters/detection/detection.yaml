# yaml-language-server: $schema=specgen.schema.json
# The line above lets an editor complete these keys and describe them.

# A script to read whole. `full` also saves on a signal, and takes every key.
script: plain

# `_target_` names any importable Python, and the other keys are its arguments.
# torchvision's detectors fit here as they are.
model: {_target_: model.CenterDetector, num_classes: 2}

# In training, model(images, targets) returns named losses, which are summed.
forward: loss_dict

data:
  # A sample is (image, target). For files in COCO's format, write instead
  # {type: coco, images: FOLDER, annotations: FILE}; that needs torchvision.
  train: {_target_: dataset.Rectangles, size: 512, seed: 0}
  val: {_target_: dataset.Rectangles, size: 64, seed: 1}
  batch_size: 16  # per device

epochs: 6
optimizer: {type: AdamW, lr: 1e-2}
lr_schedule: {policy: step, step: [4, 5], warmup: linear, warmup_iters: 20}
grad_clip: 35

# Scores data.val after each epoch, and keeps the best weights as best.pth.
eval: {type: voc, save_best: mAP}
