# @package _global_
algorithm:
  # Each agent's returns hold the others' exploring too, so advantages lean on the critic and look fewer steps ahead.
  gae_lambda: 0.6
  # The critic's errors then steer the policy, and a longer horizon lets them build up.
  gamma: 0.95
  # A weak first agreement among agents must grow faster than the entropy bonus washes it out.
  lr: 1e-3
  entropy_coeff: 0.003
