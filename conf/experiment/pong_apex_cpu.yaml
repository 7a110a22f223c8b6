# @package _global_
defaults:
  - override /algorithm: apex_dqn
  - override /env: atari
  - override /network: small_cnn
  - _self_

env:
  game: pong

network:
  halve_images: true
  subtract_background: true
  conv_filters: [[16, 6, 3], [32, 3, 2]]
  precision: float32 # the native engine runs this small network faster than torch does in bfloat16

replay:
  capacity: 100_000
  learning_starts: 5_000
  samples_per_insert: 3

algorithm:
  lr: 1e-3
  lr_factor: [[0, 1], [800_000, 0.1]]
  gamma: 0.98
  target_update_every: 100
  advantage_learning: 0.7

stop:
  env_steps: 2_000_000
  eval_return: 19.5

evaluation:
  every_env_steps: 100_000
  episodes: 6
