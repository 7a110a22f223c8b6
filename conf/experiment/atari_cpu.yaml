# @package _global_
# Any game, on two cores.
defaults:
  - override /algorithm: apex_dqn
  - override /env: atari
  - override /network: small_cnn
  - _self_

env:
  protocol:
    sticky_actions: 0.25

network:
  halve_images: true
  subtract_background: true
  conv_filters: [[16, 6, 3], [32, 3, 2]]

algorithm:
  lr: 1e-3
  lr_factor: [[0, 1], [1_000_000, 0.1]]
  gamma: 0.98
  target_update_every: 100
  epsilon_alpha: 5

replay:
  capacity: 200_000
  learning_starts: 5_000
  samples_per_insert: 3

evaluation:
  every_env_steps: 150_000
  episodes: 6
  epsilon: 0.01 # or a policy that never serves would wait out the whole episode
