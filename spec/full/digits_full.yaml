# With the other specs of this folder, it shows every guard of `script: full`.
extends: ../examples/digits.yaml
script: full
