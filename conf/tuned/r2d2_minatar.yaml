# @package _global_
algorithm:
  lr: 5e-4
  batch_size: 16
  sequence_length: 8
  burn_in: 2
  target_update_every: 1

replay:
  alpha: 0.4
