# @package _global_
algorithm:
  # Each agent's returns hold the others' exploring too, so targets take one step.
  n_step: 1
  # Over a longer horizon the maximum's bias lifts all values, until a win looks like any other move.
  gamma: 0.9
  advantage_learning: 0.5
  target_update_every: 1
  # Nearly greedy agents would play the same few games against each other.
  epsilon_base: [[0, 1], [30_000, 0.4]]
  epsilon_alpha: 2
  lr_factor: [[0, 1], [3_000_000, 0.2]]
  average_over_updates: 1_000

replay:
  samples_per_insert: 8
