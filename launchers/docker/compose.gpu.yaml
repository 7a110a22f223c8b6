# Gives the learner a GPU: docker compose -f launchers/docker/compose.yaml -f launchers/docker/compose.gpu.yaml up
services:
  learner:
    build:
      args:
        DEVICE: cuda
    command: rlpipe cluster=gpu transport=redis transport.url=redis://redis:6379 cluster.num_env_runners=0 ${ARGS:-}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
