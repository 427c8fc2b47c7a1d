# Finds the white cells in DATA_ROOT/images, from the masks in DATA_ROOT/masks.
# `python -m examples.bccd_formats masks data/BCCD data/bccd_masks` makes such folders.
script: plain
vars: {data_root: data/bccd_masks, epochs: 6}

model: {_target_: examples.segmenter.Segmenter, width: 16}
loss: {_ref_: examples.segmenter.dice_and_entropy}
data:
  train:
    type: masks
    images: ${data_root}/images
    masks: ${data_root}/masks
    values: [0, 255]
    classes: [background, WBC]
    transform:
      _target_: torchvision.transforms.v2.Compose
      transforms:
        - {_target_: torchvision.transforms.v2.Resize, size: [96, 128]}
        - {_target_: torchvision.transforms.v2.RandomHorizontalFlip}
        - {_target_: torchvision.transforms.v2.RandomVerticalFlip}
  val:
    type: holdout
    fraction: 0.2
    with: {transform: {_target_: torchvision.transforms.v2.Resize, size: [96, 128]}}
  batch_size: 8

epochs: ${epochs}
optimizer: {type: AdamW, lr: 1e-2}
lr_schedule: {policy: CosineAnnealing, by_epoch: false}
eval: {type: [miou, loss], num_classes: 1, save_best: mDice, save_images: 8}
