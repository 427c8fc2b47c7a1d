# Fine-tunes a timm classifier on DATA_ROOT/train/CLASS/* and DATA_ROOT/val/CLASS/*.
# `python -m examples.cell_crops data/BCCD data/cells` makes such a folder.
script: plain
vars: {data_root: data/cells, num_classes: 3, size: 64, epochs: 2, pretrained: true}

model:
  _target_: timm.create_model
  model_name: resnet18.a1_in1k
  pretrained: ${pretrained}
  num_classes: ${num_classes}
freeze: [conv1, bn1, layer1, layer2]
data:
  train:
    _target_: torchvision.datasets.ImageFolder
    root: ${data_root}/train
    transform:
      _target_: timm.data.create_transform
      input_size: ${size}
      is_training: true
      scale: [0.6, 1.0]
  val:
    _target_: torchvision.datasets.ImageFolder
    root: ${data_root}/val
    transform: {_target_: timm.data.create_transform, input_size: "${size}"}
  batch_size: 32
  drop_last: true

epochs: ${epochs}
optimizer:
  type: AdamW
  lr: 3e-4
  paramwise: {custom_keys: {fc: {lr_mult: 10}}}
lr_schedule: {policy: CosineAnnealing, by_epoch: false}
eval: {type: [accuracy, loss], save_best: top1}
