defaults:
  - r2d2
  - _self_

_target_: rlpipe.algorithms.agent57.Agent57
# Many small updates, since the bonus keeps moving.
batch_size: 16
sequence_length: 8
burn_in: 2
target_update_every: 1
n_step: 2 # longer returns mix in the actions of the other policies
gamma: 0.97 # under a sparse reward, 0.99 leaves too little between a good action and an idle one
epsilon_alpha: 5
num_policies: 4
curiosity: 1.0 # the last policy's weight on the bonus
curious_gamma: 0.9
bonus_scale: 0.3
bandit_window: 90 # episodes
bandit_epsilon: 0.5
