extends: _gpu.yaml

vars: {gpus: 1}
dist: dp
gpus: "${gpus}"
fp16: {loss_scale: {init_scale: 1024}}
deterministic: true
