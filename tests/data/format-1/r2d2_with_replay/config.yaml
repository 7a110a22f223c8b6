seed: 0
run_dir: r2d2_with_replay
work_dir: .
init_from: null
profile: false
algorithm:
  _target_: rlpipe.algorithms.r2d2.R2D2
  lr: 0.001
  gamma: 0.99
  batch_size: 8
  n_step: 3
  target_update_every: 25
  sequence_length: 8
  burn_in: 4
  overlap: null
  stored_state: true
  core: lstm
  core_size: 2
  skip_connection: true
  value_rescaling: true
  normalize_rewards: true
  priority_eta: 0.9
  sum_over_time: false
  dueling: true
  epsilon_base: 0.4
  epsilon_alpha: 7.0
  advantage_learning: 0.7
  average_over_updates: 500
  clip_rewards: false
  huber_delta: null
  max_grad_norm: 10.0
  optimizer: adam
  optimizer_eps: 1.0e-06
env:
  kind: gym
  id: CartPole-v1
  _target_: null
  game: null
  kwargs: {}
  wrappers: []
  max_restarts: 10
  info_keys: []
  protocol: null
network:
  encoder: auto
  conv_filters: null
  halve_images: false
  subtract_background: false
  hidden:
  - 4
  head_hidden: []
  layer_norm: true
  precision: float32
  _target_: null
  kwargs: {}
replay:
  enabled: true
  prioritized: true
  capacity: 200000
  learning_starts: 200
  samples_per_insert: 4.0
  alpha: 0.6
  beta: 0.4
  compress_frames: true
cluster:
  runtime: inline
  num_env_runners: 1
  num_envs_per_env_runner: 2
  num_learners: 1
  num_threads_per_learner: 1
  num_gpus_per_learner: 0.0
  num_gpus_per_env_runner: 0.0
  rollout_fragment_length: 32
  weight_sync_steps: 32
  timeout_s: 60.0
  cuda_graphs: true
  max_restarts: 3
  address: null
  min_env_runners: null
  placement_timeout_s: 600.0
transport:
  kind: ray
  url: null
  name: rlpipe
  max_message_bytes: 256000000
logger:
  wandb: false
  tensorboard: false
  project: rlpipe
  entity: null
  tags: []
  mode: auto
  name: null
  group: null
  videos: true
stop:
  env_steps: 520
  time_s: null
  eval_return: null
evaluation:
  every_env_steps: 10000
  episodes: 1
  epsilon: 0.0
  max_episode_steps: 30000
checkpoint:
  every_s: 60.0
  snapshot_every_env_steps: 500
  replay: true
