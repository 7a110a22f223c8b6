# @package _global_
# A throughput workload: see docs/performance.md.
defaults:
  - override /algorithm: apex_dqn
  - override /env: minatar
  - override /network: small_cnn
  - _self_

env:
  id: MinAtar/Breakout-v1

network:
  hidden: [128]
  layer_norm: false

algorithm:
  lr: 1.5e-3
  lr_factor: 1.0
  target_update_every: 50
  batch_size: 128
  n_step: 3
  advantage_learning: 0
  average_over_updates: null

replay:
  capacity: 100_000
  learning_starts: 2_000
  samples_per_insert: 4
  alpha: 0.6

cluster:
  num_env_runners: 1
  num_envs_per_env_runner: 32
  rollout_fragment_length: 32
  weight_sync_steps: 32

stop:
  env_steps: null
  time_s: 30
  eval_return: null

evaluation:
  every_env_steps: null
  episodes: 1
