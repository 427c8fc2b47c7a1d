# What `make test-gpu` runs of the full form.
extends: ../examples/gpu_fp16.yaml
script: full
