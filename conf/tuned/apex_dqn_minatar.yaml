# @package _global_
algorithm:
  epsilon_base: 0.4
  normalize_rewards: false
  lr: 2e-3
  lr_factor: [[0, 1], [3_000_000, 0.1]]
  target_update_every: 1
  advantage_learning: 0.5
  batch_size: 128
  # With the usual ladder, only environments that hardly explore live to see the late game.
  epsilon_alpha: 4

replay:
  samples_per_insert: 2
  alpha: 0.4
