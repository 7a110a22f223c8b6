# @package _global_
algorithm:
  _target_: rlpipe.algorithms.apex_dpg.ApexDPG
  lr: 1e-3
  gamma: 0.99
  batch_size: 128
  n_step: 3
  tau: 0.02
  exploration_noise: 0.5
  least_exploration_noise: 0.05
  twin_q: true
  target_noise: 0.1
  saturation_penalty: 1e-3
  max_grad_norm: null
  average_over_updates: 200

replay:
  samples_per_insert: 16
  alpha: 0.2

cluster:
  num_envs_per_env_runner: 16
