# What `python -m benchmarks.gpu` times.
script: plain
vars: {batch: 256, side: 224, workers: 8}

model: {_target_: benchmarks.resnet.ResNet50}
data:
  train: {_target_: benchmarks.resnet.SameImage, side: "${side}"}
  batch_size: "${batch}"
  workers: "${workers}"

epochs: 1
optimizer: {type: SGD, lr: 1e-3, momentum: 0.9}
bf16: true
channels_last: true
cudnn_benchmark: true
