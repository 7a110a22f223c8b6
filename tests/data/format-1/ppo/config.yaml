seed: 0
run_dir: ppo
work_dir: .
init_from: null
profile: false
algorithm:
  _target_: rlpipe.algorithms.ppo.PPO
  lr: 0.0005
  gamma: 0.99
  gae_lambda: 0.95
  batch_size: 8
  num_epochs: 4
  max_policy_lag: 1
  clip_param: 0.2
  entropy_coeff: 0.01
  vf_loss_coeff: 0.5
  initial_std: 0.6
  normalize_observations: true
  clip_rewards: false
  max_grad_norm: 0.5
  average_over_updates: null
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
  layer_norm: false
  precision: float32
  _target_: null
  kwargs: {}
replay:
  enabled: false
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
