# By epochs, but evaluated by iterations. All ranks get rank 0's weights.
extends: _editing.yaml
epochs: 3
