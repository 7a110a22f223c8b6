# @package _global_
algorithm:
  lr: 2.5e-4
  gamma: 0.99
  clip_param: 0.1
  entropy_coeff: 0.01
  clip_rewards: true

cluster:
  rollout_fragment_length: 64
