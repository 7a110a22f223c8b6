defaults:
  - prioritized
  - _self_

prioritized: false # alpha and beta have no effect
