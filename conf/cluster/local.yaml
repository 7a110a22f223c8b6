runtime: ray
num_env_runners: auto # half the cores, at most 4, and as many for each learner
num_envs_per_env_runner: 32
num_learners: 1
num_threads_per_learner: auto # at most 4
num_gpus_per_learner: 0
num_gpus_per_env_runner: 0
inference: local # or central: one network beside each learner acts for all its runners
cpu_graphs: true
cuda_graphs: true
rollout_fragment_length: 32
weight_sync_steps: 32
timeout_s: 60
fit_to_env: true # fewer copies, shorter fragments and a longer timeout for a slow or heavy environment
max_restarts: 3
address: null
min_env_runners: null # on an existing cluster, one for each learner
placement_timeout_s: 600
