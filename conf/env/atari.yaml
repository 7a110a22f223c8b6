# @package _global_
env:
  kind: atari
  game: pong
  kwargs: {}
  info_keys: []
  protocol:
    sticky_actions: 0.0
    noop_max: 30
    full_action_space: false
    fire_on_reset: true
    max_frames: 108_000
    frame_skip: 4
    frame_stack: 4

network:
  precision: auto
  normalize: false # the bounds describe the pixels

replay:
  learning_starts: 10_000

cluster:
  num_envs_per_env_runner: 16

stop:
  env_steps: 10_000_000

evaluation:
  every_env_steps: 250_000
  episodes: 10
  max_episode_steps: 27_000
