# @package _global_
# Read by `rlpipe launch`. docs/settings.md explains every key.
defaults:
  - existing@cluster
  - _self_

cluster:
  num_env_runners: 14
  num_threads_per_learner: 4
  num_gpus_per_learner: 0
  placement_timeout_s: 600

launch:
  target: slurm
  name: null # rlpipe-<date>-<time>
  partition: null
  account: null
  time_limit_min: 240
  save_s: 180 # before the limit
  max_restarts: 50
  # The most that a node offers. The job asks for what it fills.
  nodes:
    cpus: 32
    gpus: 4
    memory_gb: null # the site's default
    min_nodes: 1
    max_nodes: null # as many as the job needs
  options: [] # further sbatch options
  setup: [] # shell commands, such as: module load cuda
  env: {}
