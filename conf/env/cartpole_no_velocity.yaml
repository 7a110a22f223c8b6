# @package _global_
env:
  kind: gym
  id: CartPoleNoVelocity-v1
  kwargs: {}
  wrappers: []
  info_keys: []

stop:
  env_steps: 2_000_000
  eval_return: 495

evaluation:
  episodes: 64
