runtime: ray
num_env_runners: auto # half the cores, at most 4
num_envs_per_env_runner: 32
num_learners: 1
num_threads_per_learner: auto # the cores that are left, at most 4
num_gpus_per_learner: 0
num_gpus_per_env_runner: 0
rollout_fragment_length: 32
weight_sync_steps: 32
timeout_s: 120
