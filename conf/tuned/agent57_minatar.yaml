# @package _global_
defaults:
  - r2d2_minatar
  - _self_

algorithm:
  gamma: 0.99
