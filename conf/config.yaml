# Later entries win. docs/configuration.md explains every key.
defaults:
  - _self_
  - algorithm: apex_dqn
  - replay: prioritized
  - network: auto
  - cluster: local
  - transport: ray
  - logger: wandb
  - env: cartpole
  - optional tuned: ${algorithm}_${env}
  - experiment: null

seed: 0
run_dir: null # outputs/<date>/<time>-<algorithm>-<env>
init_from: null

stop:
  env_steps: 1_000_000
  time_s: null
  eval_return: null

evaluation:
  every_env_steps: 25_000
  episodes: 20
  epsilon: 0.0
  max_episode_steps: 30_000

checkpoint:
  every_s: 60
  snapshot_every_env_steps: null

hydra:
  job:
    name: rlpipe
  help:
    app_name: rlpipe
    template: |
      Distributed deep reinforcement learning.

        rlpipe [KEY=VALUE ...]    train, such as: rlpipe algorithm=r2d2 env=minatar env.game=freeway
        rlpipe eval RUN_DIR       score a run's policy (see rlpipe eval --help)

      Groups (GROUP=CHOICE):

      $APP_CONFIG_GROUPS
      Keys (KEY=VALUE):

      $CONFIG
      --hydra-help lists the flags, such as --cfg job, --config-dir and tab completion.
