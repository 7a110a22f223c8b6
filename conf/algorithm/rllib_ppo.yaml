# @package _global_
defaults:
  - override /replay: none

algorithm:
  _target_: rlpipe.interop.baselines.PPO
  lr: 3e-4
  gamma: 0.99
  batch_size: 128 # of one update; RLlib's minibatch_size
  train_batch_size: 2048 # env steps in a round
  num_epochs: 6
  gae_lambda: 0.95
  clip_param: 0.3
  vf_clip_param: 1e4 # RLlib's 10 leaves no gradient for a value that is off by more than 3.2
  vf_loss_coeff: 1.0
  entropy_coeff: 0.0
  max_grad_norm: null
  options: {} # any other attribute of RLlib's config: +algorithm.options.use_kl_loss=false
