# @package _global_
env:
  kind: pettingzoo
  id: null # such as classic/connect_four_v3
  _target_: null # a class or function that makes the environment, in place of the id
  kwargs: {}
  wrappers: []
  info_keys: []
  policies: auto # one for each set of spaces; or shared, each, or {NAME: [PATTERN, ...]}
  teams: auto # as random play shows them; or [[PATTERN, ...], ...]
  max_agents: null # at once, in a game without possible_agents; by default, twice the most that random play shows
  global_state: auto # PPO's critic reads state(), if the game has one
  self_play: auto # true for two players who compete
  pool_size: 8 # earlier policies
  pool_share: 0.25 # of the games, that are against one of them

cluster:
  num_envs_per_env_runner: 128 # agents, in all copies of the game

evaluation:
  every_env_steps: 50_000
  episodes: 100
  max_copies: 100
