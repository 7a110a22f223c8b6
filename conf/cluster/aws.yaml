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
  target: aws
  name: null # rlpipe-<date>-<time>
  bucket: null
  ssh_cidr: null
  region: us-east-1
  vpc: null # the region's default
  image: /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
  disk_gb: 150
  head:
    instance_type: m6i.xlarge
    cpus: null
    gpus: null
    memory_gb: null
  learners:
    instance_type: g5.2xlarge
    cpus: null
    gpus: null
    memory_gb: null
    min_nodes: 0
    max_nodes: null # as many as the job needs
    spot: false
  runners:
    instance_type: c6i.4xlarge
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
