# @package _global_
algorithm:
  lr: 1.5e-3
  batch_size: 128
  n_step: 5
  target_update_every: 100
  advantage_learning: 0.7

replay:
  samples_per_insert: 2
