extends: digits.yaml
script: full

dist: {nodes: 2}
gpus: 4
checkpoint: {every: 30 minutes, keep: 2, async: true}
slurm:
  partition: gpu
  account: vision
  time: "4:00:00"
  cpus: 4
  memory: 64G
  setup:
    - export PATH="$PWD/.venv/bin:$PATH"
  options: {mail-type: "END,FAIL", comment: digits on two nodes}
