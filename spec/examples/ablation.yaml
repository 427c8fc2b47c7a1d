# What do the width and the learning rate do on the digits? Four settings, with three seeds each.
extends: digits.yaml
vars: {lr: 3e-3, width: 16}
model: {width: "${width}"}
optimizer: {lr: "${lr}"}
sweep:
  lr: [3e-4, 3e-3]
  width: [4, 16]
  seed: [0, 1, 2]
