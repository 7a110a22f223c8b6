defaults:
  - auto
  - _self_

encoder: nature_cnn
