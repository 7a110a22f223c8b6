# Read by `rlpipe -m` only. docs/settings.md explains every key.
search: grid
metric: score # of each trial's best policy on fresh episodes; or the name of a metric, for its last value
mode: auto # evaluation.mode for the score, and otherwise max
num_samples: 16 # settings to try, each on every seed; a grid tries all
max_concurrent: auto # what the cores and the memory hold
seed: 0 # of the search
early_stopping: false
grace_env_steps: auto # a ninth of stop.env_steps
reduction_factor: 3
