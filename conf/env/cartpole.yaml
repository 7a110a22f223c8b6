# @package _global_
env:
  kind: gym
  id: CartPole-v1
  kwargs: {}
  wrappers: []
  info_keys: []

stop:
  # Above the 475 that counts as solved, since the best of many evaluations is a lucky one.
  eval_return: ${rlpipe.if_equal:${env.id},CartPole-v1,495}

evaluation:
  every_env_steps: 10_000
  episodes: 64
