defaults:
  - r2d2
  - _self_

_target_: rlpipe.algorithms.agent57.Agent57
num_policies: 4
curiosity: 1.0 # the last policy's weight on the bonus
curious_gamma: 0.97
bonus_scale: 0.1
bandit_window: 90 # episodes
bandit_epsilon: 0.5
