# @package _global_
algorithm:
  _target_: rlpipe.algorithms.sac.SAC
  lr: 1e-3
  gamma: 0.99
  batch_size: 128
  n_step: 3
  tau: 0.02
  initial_temperature: 0.1
  target_entropy: -1 # for each entry of an action
  max_grad_norm: null
  average_over_updates: 200

replay:
  samples_per_insert: 16
  alpha: 0.2

cluster:
  num_envs_per_env_runner: 16
