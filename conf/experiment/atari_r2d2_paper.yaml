# @package _global_
# Kapturowski et al. (2019). It needs billions of frames, a GPU and up to 12 GB for the replay.
defaults:
  - override /algorithm: r2d2
  - override /env: atari
  - override /network: nature_cnn
  - _self_

env:
  protocol:
    full_action_space: true
    fire_on_reset: false

network:
  hidden: [512]
  head_hidden: [512]
  layer_norm: false
  precision: float32

algorithm:
  lr: 1e-4
  gamma: 0.997
  batch_size: 64
  n_step: 5
  target_update_every: 2_500
  sequence_length: 80
  burn_in: 40
  overlap: 40
  stored_state: true
  core: lstm
  core_size: 512
  skip_connection: false
  value_rescaling: true
  normalize_rewards: false
  priority_eta: 0.9
  sum_over_time: true
  epsilon_base: 0.4
  epsilon_alpha: 7
  advantage_learning: 0
  average_over_updates: null
  clip_rewards: false
  huber_delta: null
  max_grad_norm: null
  optimizer: adam
  optimizer_eps: 1e-3

replay:
  capacity: 4_000_000
  learning_starts: 50_000
  samples_per_insert: null # the paper's actors and learner run free
  alpha: 0.9
  beta: 0.6

cluster:
  # The paper's 256 actors, as 256 environments.
  num_env_runners: 8
  num_envs_per_env_runner: 32
  rollout_fragment_length: 40
  weight_sync_steps: 400

stop:
  env_steps: 2_500_000_000

evaluation:
  every_env_steps: 5_000_000
