# @package _global_
defaults:
  - override /replay: uniform

algorithm:
  _target_: rlpipe.algorithms.iql.IQL
  lr: 1e-3
  gamma: 0.99
  batch_size: 128
  n_step: 1
  expectile: 0.7
  inverse_temperature: 3
  max_weight: 100
  tau: 0.02
  max_grad_norm: null
  average_over_updates: 500

stop:
  env_steps: null
  updates: 30_000
