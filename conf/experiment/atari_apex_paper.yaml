# @package _global_
# Horgan et al. (2018). It needs billions of frames, a GPU and up to 6 GB for the replay.
defaults:
  - override /algorithm: apex_dqn
  - override /env: atari
  - override /network: nature_cnn
  - _self_

env:
  protocol:
    full_action_space: true
    fire_on_reset: false

network:
  hidden: []
  head_hidden: [512]
  layer_norm: false
  precision: float32

algorithm:
  lr: 6.25e-5
  gamma: 0.99
  batch_size: 512
  n_step: 3
  target_update_every: 2_500
  epsilon_base: 0.4
  epsilon_alpha: 7
  advantage_learning: 0
  average_over_updates: null
  clip_rewards: true
  huber_delta: null
  max_grad_norm: 40
  optimizer: rmsprop
  optimizer_eps: 1.5e-7

replay:
  capacity: 2_000_000
  learning_starts: 50_000
  samples_per_insert: 0.78
  alpha: 0.6
  beta: 0.4

cluster:
  # The paper's 360 actors, as 360 environments.
  num_env_runners: 8
  num_envs_per_env_runner: 45
  rollout_fragment_length: 50
  weight_sync_steps: 100 # 400 frames

stop:
  env_steps: 5_000_000_000

evaluation:
  every_env_steps: 5_000_000
