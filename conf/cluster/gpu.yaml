defaults:
  - local
  - _self_

num_gpus_per_learner: 1
