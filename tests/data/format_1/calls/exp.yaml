# One process, killed outright after it had logged past its checkpoint. The guarded
# settings hold calls in many spellings.
vars: {width: 6, size: 14, tag: "it's"}
model: {_target_: toys.models.Net, width: "${width}", double: true, noisy: true}
loss: {_target_: torch.nn.CrossEntropyLoss, label_smoothing: 1e-1}
data:
  train:
    - {_target_: toys.data.Points, _args_: ["${size}", 2], noisy: true, double: true}
    - _target_: toys.data.Points
      double: true
      broken: {a: {_tuple_: [1]}, b: "${tag} {1} \"é\"", c: .inf, d: {_ref_: torch.float32}}
  sampler: {_target_: toys.data.Backwards, stride: 2}
  collate: {_target_: toys.data.doubled_collate, _partial_: true}
  batch_size: 4
epochs: 3
optimizer: {_target_: torch.optim.RMSprop, lr: 0.01, momentum: 0.5}
lr_schedule: {_ref_: toys.models.halving}
grad_clip: 1
checkpoint: {keep: 1}
log: 2 iters
