extends: ../variants/train_detector.yaml
script: full
