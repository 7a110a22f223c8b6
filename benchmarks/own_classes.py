"""A user's own algorithm and networks, in plain PyTorch, beside the built-in ones on the throughput workloads."""

import torch
from torch import Tensor, nn

import rlpipe


class Mine(rlpipe.ApexDQN):
    traceable = True

    def loss(self, module: nn.Module, target: nn.Module, batch: rlpipe.Transitions, weights: Tensor) -> rlpipe.Loss:
        with torch.no_grad():
            next_value = rlpipe.ops.double_q_value(module(batch.next_obs), target(batch.next_obs))
        q = rlpipe.ops.pick(module(batch.obs), batch.action)
        error = batch.reward + batch.discount * next_value - q
        return rlpipe.Loss((0.5 * weights * error.square()).mean(), error.detach().abs(), {"q_mean": q.mean()})


class Dense(rlpipe.Network):
    traceable, size = True, 128

    def __init__(self, spec: rlpipe.EnvSpec) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(*spec.parts[0].shape, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        return self.layers(obs["obs"])


class Convolving(rlpipe.Network):
    traceable, size = True, 128

    def __init__(self, spec: rlpipe.EnvSpec) -> None:
        super().__init__()
        height, width, channels = spec.parts[0].shape
        dense = nn.Linear(16 * (height - 2) * (width - 2), 128)
        self.layers = nn.Sequential(nn.Conv2d(channels, 16, 3), nn.ReLU(), nn.Flatten(), dense, nn.ReLU())

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        return self.layers(obs["obs"].permute(0, 3, 1, 2).float())
