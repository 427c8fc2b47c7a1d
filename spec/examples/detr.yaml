# Hugging Face's pretrained DETR on github.com/Shenggan/BCCD_Dataset. No Python of ours.
script: full
vars: {data_root: data/BCCD, pictures: data/pictures, base: facebook/detr-resnet-50, epochs: 15}

model:
  _target_: transformers.AutoModelForObjectDetection.from_pretrained
  _args_: ["${base}"]
  id2label: {0: RBC, 1: WBC, 2: Platelets}
  ignore_mismatched_sizes: true
freeze: model.backbone

data:
  train:
    type: voc
    root: ${data_root}
    split: train
    classes: [RBC, WBC, Platelets]
    transforms:
      _target_: torchvision.transforms.v2.Compose
      transforms:
        - {_target_: torchvision.transforms.v2.RandomHorizontalFlip}
        - {_target_: torchvision.transforms.v2.RandomVerticalFlip}
        - {_target_: torchvision.transforms.v2.RandomResize, min_size: 256, max_size: 320}
  val:
    type: voc
    root: ${data_root}
    split: val
    classes: [RBC, WBC, Platelets]
    transforms: {_target_: torchvision.transforms.v2.Resize, size: 288}
  test:
    type: images
    root: ${pictures}
    transform: {_target_: torchvision.transforms.v2.Resize, size: 288}
  batch_size: 2

epochs: ${epochs}
optimizer:
  type: AdamW
  lr: 1e-4
  weight_decay: 1e-4
  paramwise: {custom_keys: {class_labels_classifier: {lr_mult: 10}}}
lr_schedule: {policy: CosineAnnealing, by_epoch: false, warmup: linear, warmup_iters: 100}
grad_clip: 0.1
checkpoint: {keep: 1}
eval: {type: [coco, voc], every: 5 epochs, save_images: 8, min_score: 0.7}
