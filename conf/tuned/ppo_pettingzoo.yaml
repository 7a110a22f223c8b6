# @package _global_
algorithm:
  # Each agent's returns hold the others' exploring too, so advantages lean on the critic and look fewer steps ahead.
  gamma: 0.99
  gae_lambda: 0.6
  # A weak first agreement among agents must grow faster than the entropy bonus washes it out.
  lr: 1e-3
  entropy_coeff: 0.003
