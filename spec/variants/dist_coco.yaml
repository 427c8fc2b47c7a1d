# DDP, reshuffled every epoch, scored as COCO does.
extends: _detection.yaml
eval: coco
