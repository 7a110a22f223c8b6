defaults:
  - grid
  - _self_

search: random
