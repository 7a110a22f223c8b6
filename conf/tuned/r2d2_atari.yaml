# @package _global_
algorithm:
  lr: 5e-4
  batch_size: 12
  n_step: 4
  sequence_length: 8
  burn_in: 2
  core_size: 128
  target_update_every: 100

replay:
  samples_per_insert: 3
