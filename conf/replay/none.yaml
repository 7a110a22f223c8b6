defaults:
  - prioritized
  - _self_

enabled: false # for on-policy algorithms, which choose it by themselves
