# @package _global_
defaults:
  - override /replay: uniform

algorithm:
  _target_: rlpipe.algorithms.bc.BC
  lr: 1e-3
  gamma: 0.99 # only `rlpipe estimate` reads it
  batch_size: 128
  max_grad_norm: null
  average_over_updates: 500

stop:
  env_steps: null
  updates: 10_000
