_target_: rlpipe.algorithms.r2d2.R2D2
lr: 1e-3
lr_factor: 1.0
gamma: 0.99
batch_size: 10 # many small updates, and a target that follows closely, need the fewest env steps
n_step: 3
target_update_every: 8
sequence_length: 20
burn_in: 4
overlap: null # half the sequence
stored_state: true
core: lstm
core_size: 64
feed_reward: true # the core gets the previous reward, so a deployed policy needs it too
skip_connection: true
value_rescaling: true
normalize_rewards: true
priority_eta: 0.9
sum_over_time: false
reward_prediction: 0.0
dueling: true
epsilon_base: 0.4
epsilon_alpha: 7
advantage_learning: 0.7
average_over_updates: 500
clip_rewards: false
huber_delta: null
max_grad_norm: 10
optimizer: adam
optimizer_eps: 1e-6
