# @package _global_
# For an env whose answers lie tens or hundreds of steps back, and are paid for at once.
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
  n_step: 1
  gamma: 0.5 # later rewards are only noise where actions do not change the future; raise it where they do
  advantage_learning: 0
  lr: 3e-3

network:
  hidden: [64]
