# @package _global_
# A throughput workload: see docs/performance.md.
defaults:
  - override /algorithm: apex_dqn
  - override /env: atari
  - override /network: nature_cnn
  - _self_

env:
  game: pong

network:
  hidden: [512]
  layer_norm: false
  precision: float32

algorithm:
  batch_size: 64
  n_step: 3
  advantage_learning: 0
  average_over_updates: null

replay:
  capacity: 100_000
  learning_starts: 2_000
  samples_per_insert: 1

cluster:
  num_env_runners: 1
  num_envs_per_env_runner: 16
  rollout_fragment_length: 32
  weight_sync_steps: 32

stop:
  env_steps: null
  time_s: 30
  eval_return: null

evaluation:
  every_env_steps: null
  episodes: 1
