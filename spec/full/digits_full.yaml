# The digits example in the full form, to compare with the plain one.
extends: ../examples/digits.yaml
script: full
