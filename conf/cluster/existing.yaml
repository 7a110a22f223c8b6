defaults:
  - local
  - _self_

address: auto # HOST:PORT of the head; auto finds a cluster that this machine belongs to
num_threads_per_learner: 1
