# timm's recipe on DATA_ROOT/train/CLASS/* and DATA_ROOT/val/CLASS/*. No Python of ours.
# `python -m examples.cell_crops data/BCCD data/cells` makes such a folder.
script: full
vars: {data_root: data/cells, num_classes: 3, size: 64, epochs: 4, pretrained: true}

model:
  _target_: timm.create_model
  model_name: resnet18.a1_in1k
  pretrained: ${pretrained}
  num_classes: ${num_classes}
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
  batch_transform:
    _target_: timm.data.Mixup
    mixup_alpha: 0.2
    cutmix_alpha: 1.0
    label_smoothing: 0.1
    num_classes: ${num_classes}

epochs: ${epochs}
optimizer:
  _target_: timm.optim.create_optimizer_v2
  opt: adamw
  lr: 2e-3
  weight_decay: 0.05
  layer_decay: 0.8
lr_schedule:
  scheduler: {_target_: timm.scheduler.CosineLRScheduler, t_initial: "${epochs}"}
  every: 1 epoch
hooks: [{type: ema, momentum: 0.02, warm_up: 0, buffers: true}]
eval: {type: [accuracy, confusion], save_images: {count: 8, pick: worst}}
export: [safetensors, onnx]
