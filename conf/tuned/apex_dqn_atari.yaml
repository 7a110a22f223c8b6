# @package _global_
algorithm:
  lr: 4e-4
  batch_size: 64
  n_step: 5
  target_update_every: 250
  clip_rewards: true
