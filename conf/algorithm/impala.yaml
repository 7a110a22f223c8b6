# @package _global_
defaults:
  - ppo
  - _self_

algorithm:
  _target_: rlpipe.algorithms.impala.IMPALA
  lr: 1e-3
  gamma: 0.99
  num_epochs: 1
  max_policy_lag: null
