enabled: true
prioritized: true
capacity: auto # 200,000 steps, or what fits a quarter of the memory
learning_starts: 2_000
samples_per_insert: 4
max_samples_per_insert: null # a higher ratio, which the learner may reach in the time that it would otherwise wait
alpha: 0.6
beta: 0.4
compress_frames: true
device: auto # observations stay on a learner's GPU if they fit half of its free memory
demonstrations: null # a local Minari dataset, by its id or folder
demonstration_share: 0.25 # of each batch
hindsight: auto # on for an environment with achieved_goal, desired_goal and compute_reward
