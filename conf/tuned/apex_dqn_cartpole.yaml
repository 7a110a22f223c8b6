# @package _global_
algorithm:
  epsilon_base: 0.4
  lr: 3e-3
  advantage_learning: 0
  target_update_every: 20
  epsilon_alpha: 3
