# @package _global_
# A throughput workload, with R2D2's defaults: see docs/performance.md.
defaults:
  - override /algorithm: r2d2
  - override /env: gym
  - _self_

env:
  id: Acrobot-v1

stop:
  env_steps: null
  time_s: 30
  eval_return: null

evaluation:
  every_env_steps: null
  episodes: 1
