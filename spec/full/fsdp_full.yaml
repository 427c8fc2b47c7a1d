extends: ../examples/fsdp.yaml
script: full
