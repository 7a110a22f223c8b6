# @package _global_
# Read by `rlpipe launch`. docs/settings.md explains every key.
defaults:
  - existing@cluster
  - _self_

cluster:
  num_env_runners: 14
  num_threads_per_learner: 4
  num_gpus_per_learner: 1
  placement_timeout_s: 1800 # a new node boots and pulls the image first

launch:
  target: kubernetes
  name: null # rlpipe-<date>-<time>
  image: null
  bucket: null
  context: null # kubectl's current one
  namespace: default
  service_account: rlpipe
  env_secret: null
  # A node here is a pod.
  head:
    cpus: 2
    memory_gb: 8
  learners:
    cpus: null # one learner's
    gpus: null
    memory_gb: 24
    min_nodes: 0
    max_nodes: null # as many as the job needs
  runners:
    cpus: 5
    gpus: null
    memory_gb: 6
    min_nodes: 0
    max_nodes: null
  max_restarts: 3
  pip: []
  env: {}
  exclude: []
