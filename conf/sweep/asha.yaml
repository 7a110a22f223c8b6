defaults:
  - random
  - _self_

early_stopping: true
