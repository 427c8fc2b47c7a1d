# A full script for torch 1.13, killed outright inside an epoch.
script: full
torch: "1.13"
model: {_target_: toys.models.Net, noisy: true, double: true}
data:
  train: {_target_: toys.data.Points, size: 36, noisy: true, double: true}
  val: {_target_: toys.data.Points, size: 11, seed: 1, double: true}
  batch_size: 4
  val_collate: stack
  group_by: aspect_ratio
epochs: 3
optimizer: {type: SGD, lr: 0.05, momentum: 0.9}
lr_schedule: {policy: CosineAnnealingCooldown, by_epoch: false, cool_down_time: 5, min_lr: 0.01}
hooks: [set_epoch]
eval: {type: accuracy, every: 4 iters, dynamic_intervals: [[16, 2]]}
checkpoint: {every: 5 iters, keep: 1}
log: 2 iters
