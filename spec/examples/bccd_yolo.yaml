# bccd.yaml on the same boxes in YOLO's format.
# `python -m examples.bccd_formats yolo data/BCCD data/bccd_yolo` converts them.
extends: bccd.yaml
vars: {data_root: data/bccd_yolo}
data:
  train:
    type: yolo
    file: ${data_root}/data.yaml
    transform:
      _target_: torchvision.transforms.v2.Compose
      transforms:
        - {_target_: torchvision.transforms.v2.RandomHorizontalFlip}
        - {_target_: torchvision.transforms.v2.RandomVerticalFlip}
  val: {type: yolo, file: "${data_root}/data.yaml"}
