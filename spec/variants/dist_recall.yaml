# DDP, scored by the recall of the RPN's proposals.
extends: _detection.yaml
eval:
  type: recall
  predict: {_ref_: examples.shape_detectors.predict_proposals}
