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
  keypoints: [16, 6, 2]
  conv_filters: [[16, 6, 3], [16, 3, 2], [16, 4, 2]] # few features, which would otherwise drown out the keypoints
  hidden: [256, 256]
  precision: float32 # the native engine runs this small network faster than torch does in bfloat16

algorithm:
  batch_size: 64
  lr: 1e-3
  lr_factor: [[0, 1], [1_200_000, 0.1]]
  gamma: 0.98
  target_update_every: 250
  average_over_updates: 2_000
  epsilon_alpha: 5

replay:
  capacity: 200_000
  learning_starts: 5_000
  samples_per_insert: 3
  max_samples_per_insert: 16

evaluation:
  every_env_steps: 150_000
  episodes: 6
  epsilon: 0.01 # or a policy that never serves would wait out the whole episode
