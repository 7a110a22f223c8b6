kind: gym
id: null
kwargs: {}
info_keys: []
