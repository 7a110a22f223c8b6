# Read by `rlpipe -m` only. docs/sweeps.md explains every key.
search: grid
metric: evaluation/episode_return_mean
mode: max
num_samples: 16 # settings to try, each on every seed; a grid tries all
max_concurrent: auto # what the cores and the memory hold
seed: 0 # of the search
early_stopping: false
grace_env_steps: auto # a ninth of stop.env_steps
reduction_factor: 3
