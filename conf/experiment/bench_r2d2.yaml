# @package _global_
# A throughput workload: see docs/performance.md.
defaults:
  - override /algorithm: r2d2
  - override /env: gym
  - _self_

env:
  id: Acrobot-v1

algorithm:
  batch_size: 32
  target_update_every: 25

stop:
  env_steps: null
  time_s: 30
  eval_return: null

evaluation:
  every_env_steps: null
  episodes: 1
