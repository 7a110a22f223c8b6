# @package _global_
defaults:
  - pong_apex_cpu
  - override /algorithm: r2d2
  - _self_

algorithm:
  sequence_length: 5
  burn_in: 1
  core_size: 32
