# @package _global_
algorithm:
  lr: 5e-4
  entropy_coeff: 0.01
  clip_rewards: true
