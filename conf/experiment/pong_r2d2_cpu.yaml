# @package _global_
defaults:
  - pong_apex_cpu
  - override /algorithm: r2d2
  - _self_
