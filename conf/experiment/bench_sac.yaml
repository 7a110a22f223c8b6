# @package _global_
# A throughput workload, with SAC's defaults: see docs/performance.md.
defaults:
  - override /algorithm: sac
  - override /env: gym
  - _self_

env:
  id: HalfCheetah-v5

stop:
  env_steps: null
  time_s: 30
  eval_return: null

evaluation:
  every_env_steps: null
  episodes: 1
