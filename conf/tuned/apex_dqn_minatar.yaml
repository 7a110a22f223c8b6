# @package _global_
algorithm:
  lr: 5e-4
  batch_size: 128
  target_update_every: 250
