# @package _global_
defaults:
  - override /replay: none

algorithm:
  _target_: rlpipe.algorithms.ppo.PPO
  lr: 5e-4
  gamma: 0.995
  gae_lambda: 0.95
  batch_size: 256
  num_epochs: 4
  max_policy_lag: 1
  clip_param: 0.2
  entropy_coeff: 0.01
  vf_loss_coeff: 0.5
  initial_std: 0.6
  core: null # lstm, gru or lru, for a policy with memory
  core_size: 64
  feed_reward: true # a core gets the previous reward, so a deployed policy needs it too
  normalize_observations: true
  clip_rewards: false
  max_grad_norm: 0.5
  average_over_updates: null

network:
  layer_norm: false
