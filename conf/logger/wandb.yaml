wandb: true
tensorboard: true
project: rlpipe
entity: null
tags: []
mode: auto # online with an API key, offline without
