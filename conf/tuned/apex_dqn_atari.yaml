# @package _global_
algorithm:
  epsilon_base: 0.4
  normalize_rewards: false
  lr: 4e-4
  batch_size: 64
  n_step: 5
  target_update_every: 250
  clip_rewards: true
