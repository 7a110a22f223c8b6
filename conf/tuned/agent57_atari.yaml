# @package _global_
defaults:
  - r2d2_atari
