_target_: rlpipe.interop.baselines.DQN
lr: 5e-4
gamma: 0.99
batch_size: 64
n_step: 3
target_network_update_freq: 500 # env steps
final_epsilon: 0.02
epsilon_steps: 20_000
max_grad_norm: 40
options: {} # any other attribute of RLlib's config: +algorithm.options.double_q=false
