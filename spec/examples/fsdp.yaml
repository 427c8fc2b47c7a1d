extends: digits.yaml
script: full

dist:
  mode: fsdp
  shard: [Conv2d, Linear]
  activation_checkpointing: [Conv2d]
gpus: 2
grad_clip: 5
