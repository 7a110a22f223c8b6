"""Your own network, which serves every algorithm.

rlpipe algorithm=ppo network._target_=gated_network.Gated +network.kwargs.width=32
"""

import math

import torch
from torch import Tensor, nn

import rlpipe


class Gated(rlpipe.Network):
    def __init__(self, spec: rlpipe.EnvSpec, width: int = 64) -> None:
        super().__init__()
        inputs = sum(math.prod(part.shape) for part in spec.parts)
        self.layers = nn.Sequential(nn.Linear(inputs, 2 * width), nn.GLU(), nn.Linear(width, width), nn.ReLU())
        self.size = width

    def forward(self, obs: dict[str, Tensor]) -> Tensor:  # name -> [N, ...] -> [N, size]
        return self.layers(torch.cat([part.flatten(1).float() for part in obs.values()], 1))
