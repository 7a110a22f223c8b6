# @package _global_
env:
  kind: gym
  id: Pendulum-v1
  kwargs: {}
  wrappers: []
  info_keys: []

evaluation:
  every_env_steps: 10_000
  episodes: 64
