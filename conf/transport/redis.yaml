# docs/redis.md explains passwords, TLS and outside actors.
kind: redis
url: redis://127.0.0.1:6379
name: rlpipe
max_message_bytes: 256_000_000
