# yaml-language-server: $schema=specgen.schema.json
# The line above lets an editor complete these keys and describe them.

# A script to read whole. `full` also saves on a signal, and takes every key.
script: plain

# `_target_` names any importable Python, and the other keys are its arguments.
model: {_target_: model.SmallUNet, num_classes: 3}

data:
  # A sample is (image, mask). For your own files, write instead
  # {type: masks, images: FOLDER, masks: FOLDER}; that needs torchvision.
  train: {_target_: dataset.Scenes, size: 400}
  val: {type: holdout, fraction: 0.2}  # Training leaves this part out.
  batch_size: 16  # per device

epochs: 6
optimizer: {type: AdamW, lr: 1e-2}
lr_schedule: {policy: CosineAnnealing, by_epoch: false}

# Scores data.val after each epoch, and keeps the best weights as best.pth.
eval: {type: miou, num_classes: 3, save_best: mIoU}
