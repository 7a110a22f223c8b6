# @package _global_
# For an env in which the right action depends on what was seen tens or hundreds of steps before.
defaults:
  - override /algorithm: r2d2
  - _self_

algorithm:
  core: lru
  core_size: 128
  sequence_length: 128
  overlap: 0
  burn_in: 0
  batch_size: 4
  gamma: 0.98
  n_step: 3
  advantage_learning: 0.7 # it keeps the gap between a right and a wrong answer above the noise of a long horizon
  reward_prediction: 4.0
  target_update_every: 25
  lr: 3e-3

network:
  hidden: [64]
