# @package _global_
env:
  kind: minatar
  game: breakout # the -v0 games: all six actions, sticky with probability 0.1
  id: null # such as MinAtar/Breakout-v1, in place of the game
  kwargs: {}
  wrappers: []
  info_keys: []

network:
  normalize: false # the bounds describe the pixels

replay:
  learning_starts: 5_000

stop:
  env_steps: 4_000_000

evaluation:
  every_env_steps: 500_000 # a good policy's episodes last for thousands of steps
  max_episode_steps: 10_000
