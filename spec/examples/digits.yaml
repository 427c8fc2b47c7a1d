script: plain
model: {_target_: examples.digits.DigitNet, width: 16}
data:
  train: {_target_: examples.digits.Digits, train: true}
  val: {_target_: examples.digits.Digits, train: false}
  batch_size: 16

epochs: 10
optimizer: {type: AdamW, lr: 3e-3}
lr_schedule: {policy: CosineAnnealing, by_epoch: false}
eval: accuracy
