enabled: true
prioritized: true
capacity: auto # 200,000 steps, or what fits a quarter of the memory
learning_starts: 2_000
samples_per_insert: 4
runners_wait: true # for the learner to reach that ratio; with false, it is only an upper limit
alpha: 0.6
beta: 0.4
compress_frames: true
device: auto # observations stay on a learner's GPU if they fit half of its free memory
demonstrations: null # a local Minari dataset, by its id or folder
demonstration_share: 0.25 # of each batch
hindsight: auto # on for an environment with achieved_goal, desired_goal and compute_reward
