# LoRA on DINOv2, for DATA_ROOT/train/CLASS/* and DATA_ROOT/val/CLASS/*. No Python of ours.
# `python -m examples.cell_crops data/BCCD data/cells` makes such a folder.
script: full
vars: {data_root: data/cells, base: facebook/dinov2-small, num_classes: 3, size: 56, epochs: 2}

model:
  _target_: peft.get_peft_model
  model:
    _target_: transformers.AutoModelForImageClassification.from_pretrained
    _args_: ["${base}"]
    num_labels: ${num_classes}
  peft_config:
    _target_: peft.LoraConfig
    r: 16
    lora_alpha: 16
    target_modules: [query, value, q_proj, v_proj]  # Their names differ between versions.
    modules_to_save: [classifier]
select: {output: logits}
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

epochs: ${epochs}
optimizer: {type: AdamW, lr: 1e-3}
lr_schedule: {policy: CosineAnnealing, by_epoch: false, warmup: linear, warmup_iters: 10}
checkpoint: {trainable_only: true}
eval: accuracy
export: pretrained
