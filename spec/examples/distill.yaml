# A small student learns from the trained `digits` model, and needs no labels for that.
script: plain
vars: {teacher: work_dirs/digits/latest.pth, epochs: 20}

model:
  _target_: examples.distillation.Pair
  teacher: {_target_: examples.digits.DigitNet, width: 16}
  student: {_target_: examples.digits.DigitNet, width: 4}
load_from: [{path: "${teacher}", into: teacher}]
freeze: {names: teacher, eval: true}
forward: {_ref_: examples.distillation.imitate}
data:
  train: {_target_: examples.digits.Digits, train: true}
  val: {_target_: examples.digits.Digits, train: false}
  batch_size: 16
  batch_transform: {_target_: torchvision.transforms.v2.MixUp, num_classes: 10}

epochs: ${epochs}
optimizer: {type: AdamW, lr: 1e-2}
lr_schedule: {policy: CosineAnnealing, by_epoch: false}
eval: accuracy
