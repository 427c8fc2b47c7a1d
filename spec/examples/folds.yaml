# Five folds of a pretrained classifier on DATA_ROOT/CLASS/IMAGE_N.png. No Python of ours.
# `python -m examples.cell_crops data/BCCD data/cells` makes such a folder.
script: plain
vars: {data_root: data/cells/train, fold: 0, size: 48, pretrained: true}
sweep: {fold: [0, 1, 2, 3, 4]}

model:
  _target_: timm.create_model
  model_name: resnet18.a1_in1k
  pretrained: ${pretrained}
  num_classes: 3
freeze: [conv1, bn1, layer1, layer2]
data:
  train:
    _target_: torchvision.datasets.ImageFolder
    root: ${data_root}
    transform:
      _target_: timm.data.create_transform
      input_size: ${size}
      is_training: true
      scale: [0.6, 1.0]
  val:
    type: holdout
    folds: 5
    fold: ${fold}
    group: {pattern: '(.+)_\d+\.png'}  # The cells of one image stay together.
    with: {transform: {_target_: timm.data.create_transform, input_size: "${size}"}}
  balance: true  # Five cells in six are red ones.
  batch_size: 32
  drop_last: true

epochs: 1
optimizer: {type: AdamW, lr: 3e-4, paramwise: {custom_keys: {fc: {lr_mult: 10}}}}
lr_schedule: {policy: CosineAnnealing, by_epoch: false}
eval: [accuracy, loss]
