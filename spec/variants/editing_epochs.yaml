# By epochs, but evaluated by iterations, into eval.log. All ranks get rank 0's weights.
extends: _editing.yaml
epochs: 3
