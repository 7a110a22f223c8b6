defaults:
  - grid
  - _self_

search: optuna
