# A small Faster R-CNN, from scratch, on github.com/Shenggan/BCCD_Dataset. No Python of ours.
script: plain
vars: {data_root: data/BCCD, epochs: 6}

model:
  _target_: torchvision.models.detection.FasterRCNN
  backbone:
    _target_: torchvision.models.detection.backbone_utils.BackboneWithFPN
    backbone: {_target_: torchvision.models.resnet18}
    return_layers: {layer2: "0"}
    in_channels_list: [128]
    out_channels: 64
  min_size: 192
  max_size: 256
  rpn_anchor_generator:
    _target_: torchvision.models.detection.anchor_utils.AnchorGenerator
    sizes: [[16, 32, 48], [64, 96, 128]]
    aspect_ratios: [[1.0], [1.0]]
  box_roi_pool:
    _target_: torchvision.ops.MultiScaleRoIAlign
    featmap_names: ["0"]
    output_size: 5
    sampling_ratio: 2
  box_head:
    _target_: torchvision.models.detection.faster_rcnn.TwoMLPHead
    in_channels: 1600
    representation_size: 256
  box_predictor:
    _target_: torchvision.models.detection.faster_rcnn.FastRCNNPredictor
    in_channels: 256
    num_classes: 4  # The background counts.
  rpn_pre_nms_top_n_train: 600
  rpn_post_nms_top_n_train: 200
  rpn_post_nms_top_n_test: 200
  box_batch_size_per_image: 128
forward: loss_dict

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
  val: {type: voc, root: "${data_root}", split: val, classes: [RBC, WBC, Platelets]}
  batch_size: 2

epochs: ${epochs}
optimizer: {type: AdamW, lr: 2e-3, weight_decay: 0.05}
lr_schedule: {policy: CosineAnnealing, by_epoch: false, warmup: linear, warmup_iters: 50}
grad_clip: 10
eval: {type: [coco, voc, loss], every: 2 epochs, save_best: bbox_mAP, save_images: 8, save_predictions: true}
