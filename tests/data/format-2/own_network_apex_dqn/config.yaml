seed: 0
run_dir: own_network_apex_dqn
work_dir: .
init_from: null
profile: false
callbacks: []
algorithm:
  _target_: rlpipe.algorithms.apex_dqn.ApexDQN
  lr: 0.001
  lr_factor: 1.0
  gamma: 0.99
  batch_size: 16
  n_step: 3
  target_update_every: 50
  dueling: true
  epsilon_base:
  - - 0
    - 1
  - - 100000
    - 0.4
  epsilon_alpha: 7.0
  advantage_learning: 0.0
  average_over_updates: 500
  clip_rewards: false
  huber_delta: null
  max_grad_norm: 10.0
  optimizer: adam
  optimizer_eps: 1.0e-05
  normalize_rewards: true
env:
  kind: gym
  id: null
  _target_: old_parts.CartPole
  game: null
  kwargs: {}
  wrappers: []
  max_restarts: 10
  info_keys: []
  final_info_keys: []
  action_mask: auto
  factored_actions: true
  threaded: false
  image_stacks: true
  float64: false
  protocol: null
  self_play: false
  pool_size: 8
  pool_share: 0.25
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
  normalize: true
  _target_: old_parts.Gated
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
  device: auto
  demonstrations: null
  demonstration_share: 0.25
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
  inference: local
  cpu_graphs: true
  cuda_graphs: true
  max_restarts: 3
  fit_to_env: true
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
  env_steps: 600
  time_s: null
  eval_return: null
evaluation:
  every_env_steps: 25000
  episodes: 2
  epsilon: 0.0
  max_episode_steps: 30000
  max_copies: 32
  stochastic: false
  metric: return
  mode: max
  opponent: null
  env: {}
checkpoint:
  every_s: 60.0
  snapshot_every_env_steps: null
  replay: true
