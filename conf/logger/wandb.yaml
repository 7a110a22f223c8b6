wandb: true
tensorboard: true
project: rlpipe
entity: null
tags: []
mode: auto # online with an API key, offline without
name: null # of the wandb run; default: the folder's
group: null # runs that wandb averages; default: those whose settings differ only in the seed
videos: true # of the best policy, for wandb
