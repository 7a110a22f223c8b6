# @package _global_
defaults:
  - r2d2_atari
  - _self_

algorithm:
  gamma: 0.99
