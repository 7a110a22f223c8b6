# @package _global_
# Read by `rlpipe launch`. docs/settings.md explains every key.
defaults:
  - existing@cluster
  - _self_

cluster:
  num_env_runners: 14
  num_threads_per_learner: 4
  num_gpus_per_learner: 1
  placement_timeout_s: 1800 # a new machine boots and installs first

launch:
  target: gcp
  name: null # rlpipe-<date>-<time>
  project: null
  bucket: null
  ssh_cidr: null
  zone: us-central1-a
  image: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580
  disk_gb: 150
  head:
    instance_type: n2-standard-4
    cpus: null
    gpus: null
    memory_gb: null
  learners:
    instance_type: g2-standard-8
    cpus: null
    gpus: null
    memory_gb: null
    min_nodes: 0
    max_nodes: null # as many as the job needs
    spot: false
  runners:
    instance_type: n2-standard-16
    cpus: null
    gpus: null
    memory_gb: null
    min_nodes: 0
    max_nodes: null
    spot: true
  max_restarts: 3
  setup: [] # shell commands for every node
  pip: []
  env: {}
  exclude: []
