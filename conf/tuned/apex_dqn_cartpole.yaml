# @package _global_
algorithm:
  lr: 3e-3
  target_update_every: 20
  epsilon_alpha: 3
