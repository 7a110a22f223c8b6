# Later entries win. docs/settings.md explains every key.
defaults:
  - _self_
  - replay: prioritized
  - network: auto
  - cluster: local
  - transport: ray
  - logger: wandb
  - sweep: grid
  - algorithm: apex_dqn
  - env: cartpole
  - optional tuned: ${algorithm}_${env}
  - experiment: null

seed: 0
run_dir: null # outputs/<date>/<time>-<algorithm>-<env>
init_from: null
profile: false
callbacks: [] # such as [{_target_: my_module.Promote, goal: 0.9}]

env:
  final_info_keys: [] # entries of `info` to read at each episode's end
  reset_options: {} # for every reset
  max_copies: auto # open at once in the whole run; auto is 1 if copies disturb each other, and otherwise no limit
  action_mask: auto # a Dict observation's action_mask; or info, method, null
  factored_actions: auto # an output for each entry of an action, if the algorithm takes that
  action_bounds: auto # the environment's own, or those of the logs that init_from has learnt from
  image_stacks: auto # a stack of frames is an image
  float64: auto # observations stay that wide until they are centred, if they lie far from 0
  threaded: auto # copies step side by side, if a step mostly waits

data:
  path: null # a Minari dataset, for algorithm=bc or iql
  held_out: 0.1 # of its episodes, under env=none

network:
  normalize: auto # every network gets its inputs centred and scaled by the run's data
  critic_only: [] # keys of a Dict observation that only critics read
  freeze: [] # parts that do not train, such as [encoder]

fine_tuning:
  hold_steps: auto # under init_from, only the critics learn until then
  ramp_steps: auto # and the policy's steps then grow to their full size

stop:
  env_steps: 1_000_000
  updates: null
  time_s: null
  eval_return: null

evaluation:
  every_env_steps: 25_000
  episodes: 20
  epsilon: 0.0
  max_episode_steps: 30_000
  max_copies: 32
  stochastic: false
  metric: return # what chooses the best policy; or success_rate, info/KEY
  mode: max # or min
  opponent: null # under self-play: a function, or another run's folder, in place of a random player
  env: {} # what differs from the training environment

checkpoint:
  every_s: 60
  snapshot_every_env_steps: null
  replay: true

hydra:
  job:
    name: rlpipe
  help:
    app_name: rlpipe
    template: |
      Distributed deep reinforcement learning.

        rlpipe [KEY=VALUE ...]      train, such as: rlpipe algorithm=r2d2 env=minatar env.game=freeway
        rlpipe -m KEY=A,B ...       sweep, such as: rlpipe -m algorithm=apex_dqn,r2d2 seed=0,1,2
        rlpipe resume RUN_DIR       continue a killed, interrupted or finished run or sweep
        rlpipe eval RUN_DIR         score a run's policy
        rlpipe report DIR ...       curves and statistics, as one HTML page
        rlpipe plan [KEY=VALUE ...] measure and size a run before starting it
        rlpipe dashboard            create the wandb workspace
        rlpipe import TABLE         turn a CSV or Parquet log into a dataset
        rlpipe estimate RUN_DIR     estimate a policy's value from a dataset
        rlpipe export RUN_DIR       export the policy for RLlib or ONNX, or its episodes
        rlpipe actor --url URL      join a run as an env runner, through Redis
        rlpipe launch cluster=NAME  run on a cloud, Kubernetes or Slurm cluster

      rlpipe COMMAND --help lists a command's options.

      Groups (GROUP=CHOICE):

      $APP_CONFIG_GROUPS
      Keys (KEY=VALUE):

      $CONFIG
      --hydra-help lists the flags, such as --cfg job, --config-dir and tab completion.
