# @package _global_
# A throughput workload: see docs/performance.md.
defaults:
  - override /algorithm: apex_dqn
  - override /env: cartpole
  - override /network: mlp
  - _self_

network:
  hidden: [128, 128]
  layer_norm: false
  normalize: false

algorithm:
  batch_size: 256
  n_step: 3
  normalize_rewards: false
  advantage_learning: 0
  average_over_updates: null

replay:
  capacity: 100_000
  learning_starts: 2_000
  samples_per_insert: 4

cluster:
  num_env_runners: 1
  num_envs_per_env_runner: 64
  rollout_fragment_length: 64
  weight_sync_steps: 64

stop:
  env_steps: null
  time_s: 30
  eval_return: null

evaluation:
  every_env_steps: null
  episodes: 1
