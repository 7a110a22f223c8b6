# @package _global_
# For any env and any algorithm with a replay, where steps are dear: it spends compute to save them.
replay:
  learning_starts: 500
  samples_per_insert: 128

# So many updates make the weights wander, and their average scores higher.
algorithm:
  average_over_updates: 5_000

# A few copies play whole episodes early, and every few steps they act on what has just been learnt.
cluster:
  num_env_runners: ${cluster.num_learners}
  num_envs_per_env_runner: 4
  rollout_fragment_length: 4
  weight_sync_steps: 4
