_target_: rlpipe.algorithms.apex_dqn.ApexDQN
lr: 1e-3
lr_factor: 1.0
gamma: 0.99
batch_size: 256
n_step: 3
target_update_every: 50
dueling: true
epsilon_base: [[0, 1], [100_000, 0.4]] # random play finds first rewards that an untrained greedy policy never would
epsilon_alpha: 7
advantage_learning: 0.7 # without it, an action that wastes a step is worth 99% of the best one
average_over_updates: 500
clip_rewards: false
normalize_rewards: auto # true, unless init_from names a run without it
huber_delta: null
max_grad_norm: 10
optimizer: adam
optimizer_eps: 1e-5
