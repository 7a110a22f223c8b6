# @package _global_
# Any game, on one GPU and about 12 cores. No score has been measured with it.
defaults:
  - override /algorithm: apex_dqn
  - override /env: atari
  - override /network: nature_cnn
  - override /cluster: gpu
  - _self_

env:
  protocol:
    sticky_actions: 0.25

network:
  subtract_background: true
  keypoints: [16, 12, 4] # those of atari_cpu, on frames of twice the size

algorithm:
  lr: 4e-4
  batch_size: 512
  n_step: 3
  target_update_every: 250
  epsilon_alpha: 5

replay:
  capacity: 1_000_000
  learning_starts: 20_000
  samples_per_insert: 8

cluster:
  num_env_runners: 8

stop:
  env_steps: 50_000_000

evaluation:
  every_env_steps: 250_000
