# @package _global_
# All three of your own at once. From the examples folder: rlpipe --config-dir conf experiment=mine
defaults:
  - override /env: gym

algorithm:
  _target_: munchausen.MunchausenDQN
  temperature: 0.03
  gamma: 0.9

network:
  _target_: gated_network.Gated
  kwargs: {width: 32}

env:
  id: walk:Walk-v0
  kwargs: {length: 4}
  wrappers:
    - {_target_: walk.StepCost, cost: 0.125}

stop:
  env_steps: 30_000
