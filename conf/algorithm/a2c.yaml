# @package _global_
defaults:
  - ppo
  - _self_

algorithm:
  _target_: rlpipe.algorithms.ppo.A2C
  lr: 5e-4
  gamma: 0.99
  batch_size: 512
  num_epochs: 1
  clip_param: null

cluster:
  rollout_fragment_length: 16
