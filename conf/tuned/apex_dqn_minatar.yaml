# @package _global_
algorithm:
  epsilon_base: 0.4
  normalize_rewards: false
  lr: 1.5e-3
  batch_size: 128
  # With the usual ladder, only environments that hardly explore live to see the late game.
  epsilon_alpha: 4

replay:
  samples_per_insert: 2
