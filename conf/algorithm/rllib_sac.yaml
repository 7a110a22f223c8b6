# @package _global_
algorithm:
  _target_: rlpipe.interop.baselines.SAC
  lr: 1e-3 # the actor's, the critics' and the temperature's
  gamma: 0.99
  batch_size: 64
  n_step: 1
  tau: 0.005
  initial_alpha: 1.0
  max_grad_norm: null
  options: # any other attribute of RLlib's config: +algorithm.options.twin_q=false
    model_config: { fcnet_activation: relu, fusionnet_activation: relu }

network:
  hidden: [64, 64] # RLlib's own sizes give 1.4 million parameters on Pendulum

replay:
  samples_per_insert: 32

cluster:
  num_envs_per_env_runner: 4
  rollout_fragment_length: 8
