defaults:
  - grid
  - _self_

search: pbt
num_samples: 8 # members, if a key is an interval; listed values all take part
interval_env_steps: auto # of a round: a tenth of stop.env_steps
