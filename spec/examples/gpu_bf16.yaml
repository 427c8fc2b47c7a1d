extends: _gpu.yaml

dist: ddp
bf16: true
compile: true
