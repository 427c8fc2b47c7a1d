# DDP with the plain optimizer, scored by VOC's mAP with mmdetection's pixel rule.
extends: _detection.yaml
optimizer: {paramwise: null}
eval: {type: voc, plus_one: true}
