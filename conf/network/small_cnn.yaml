defaults:
  - auto
  - _self_

encoder: small_cnn
