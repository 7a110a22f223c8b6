# @package _global_
# A throughput workload: see docs/performance.md.
defaults:
  - override /algorithm: ppo
  - override /env: cartpole
  - override /network: mlp
  - override /replay: none
  - _self_

network:
  hidden: [128, 128]
  layer_norm: false

algorithm:
  batch_size: 256
  num_epochs: 4

cluster:
  num_env_runners: 1
  num_envs_per_env_runner: 64
  rollout_fragment_length: 32

stop:
  env_steps: null
  time_s: 30
  eval_return: null

evaluation:
  every_env_steps: null
  episodes: 1
