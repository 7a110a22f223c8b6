# @package _global_
defaults:
  - override /replay: none

algorithm:
  _target_: rlpipe.interop.baselines.IMPALA
  lr: 5e-4
  gamma: 0.99
  batch_size: 500 # rounded up to whole fragments
  vf_loss_coeff: 0.05
  entropy_coeff: 0.01
  max_grad_norm: 40
  options: {} # any other attribute of RLlib's config: +algorithm.options.broadcast_interval=2

cluster:
  num_envs_per_env_runner: 16
