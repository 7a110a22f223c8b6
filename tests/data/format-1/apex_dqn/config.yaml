seed: 0
run_dir: /tmp/apex_dqn
work_dir: /
init_from: null
algorithm:
  _target_: rlpipe.algorithms.apex_dqn.ApexDQN
  lr: 0.003
  gamma: 0.99
  batch_size: 8
  n_step: 3
  target_update_every: 20
  dueling: true
  epsilon_base: 0.4
  epsilon_alpha: 3.0
  advantage_learning: 0.0
  average_over_updates: 500
  clip_rewards: false
  huber_delta: null
  max_grad_norm: 10.0
  optimizer: adam
  optimizer_eps: 1.0e-05
env:
  kind: gym
  id: CartPole-v1
  game: null
  kwargs: {}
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
replay:
  prioritized: true
  capacity: 200000
  learning_starts: 200
  samples_per_insert: 4.0
  alpha: 0.6
  beta: 0.4
cluster:
  runtime: inline
  num_env_runners: 1
  num_envs_per_env_runner: 4
  num_learners: 1
  num_threads_per_learner: 1
  num_gpus_per_learner: 0.0
  num_gpus_per_env_runner: 0.0
  rollout_fragment_length: 32
  weight_sync_steps: 32
  timeout_s: 120.0
transport:
  kind: ray
logger:
  wandb: false
  tensorboard: false
  project: rlpipe
  entity: null
  tags: []
  mode: auto
stop:
  env_steps: 900
  time_s: null
  eval_return: 495.0
evaluation:
  every_env_steps: 10000
  episodes: 2
  epsilon: 0.0
  max_episode_steps: 30000
checkpoint:
  every_s: 60.0
  snapshot_every_env_steps: 500
