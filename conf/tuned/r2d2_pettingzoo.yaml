# @package _global_
algorithm:
  # Each agent's returns hold the others' exploring too, so targets take one step.
  n_step: 1
  # Nearly greedy agents would play the same few games against each other.
  epsilon_alpha: 2
