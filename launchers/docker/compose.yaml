# A learner, Redis and any number of actors. docs/launch/docker.md explains it.
#   export RLPIPE_REDIS_PASSWORD=$(openssl rand -hex 16)
#   ARGS='env=cartpole seed=1' docker compose -f launchers/docker/compose.yaml up --build --scale actor=4
name: rlpipe

x-rlpipe: &rlpipe
  build:
    context: ../..
    dockerfile: launchers/docker/Dockerfile
    args:
      EXTRAS: ${EXTRAS:-}
  init: true
  cap_drop: [ALL]
  depends_on:
    redis:
      condition: service_healthy

services:
  # No port is published: only these services reach it.
  redis:
    image: redis:7.4-alpine
    user: redis
    cap_drop: [ALL]
    environment: [RLPIPE_REDIS_PASSWORD]
    # The password goes in through stdin, to stay off the command line.
    command:
      - sh
      - -c
      - |
        : "$${RLPIPE_REDIS_PASSWORD:?export it first, such as with: openssl rand -hex 16}"
        exec redis-server - <<END
        requirepass "$$(printf %s "$$RLPIPE_REDIS_PASSWORD" | sed 's/[\\"]/\\&/g')"
        save ""
        END
    healthcheck:
      test: [CMD-SHELL, 'REDISCLI_AUTH="$$RLPIPE_REDIS_PASSWORD" redis-cli ping | grep -q PONG']
      interval: 2s
      retries: 15

  learner:
    <<: *rlpipe
    command: rlpipe transport=redis transport.url=redis://redis:6379 cluster.num_env_runners=0 ${ARGS:-}
    environment: [RLPIPE_REDIS_PASSWORD, WANDB_API_KEY, WANDB_BASE_URL, WANDB_ENTITY, PYTHONPATH=/code]
    volumes:
      - outputs:/work/outputs
      - ${CODE:-.}:/code:ro
    shm_size: 10gb # with less, Ray may put its object store on disk; only what it uses takes memory
    stop_grace_period: 2m # for the last checkpoint

  actor:
    <<: *rlpipe
    command: rlpipe actor --url redis://redis:6379
    environment: [RLPIPE_REDIS_PASSWORD, PYTHONPATH=/code]
    volumes:
      - ${CODE:-.}:/code:ro
    restart: on-failure:3
    deploy:
      replicas: 2

volumes:
  outputs:
