# Also evaluates, which the original refuses to do without distribution.
extends: non_dist_workflow.yaml
eval: accuracy
