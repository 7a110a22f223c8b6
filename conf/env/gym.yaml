kind: gym
id: null
_target_: null # a class or function that makes the environment, in place of the id
kwargs: {}
wrappers: []
info_keys: []
