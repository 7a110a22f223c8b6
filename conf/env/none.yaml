# @package _global_
env:
  kind: none # for a run from a dataset, which gives the spaces

evaluation:
  metric: held_out
