defaults:
  - local
  - _self_

# Nothing depends on the machine's size, so on a CPU one seed gives one result.
runtime: inline
num_env_runners: 1
num_threads_per_learner: 1
