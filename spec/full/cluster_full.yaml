extends: ../examples/cluster.yaml
script: full
