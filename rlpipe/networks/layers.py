"""Building blocks that encoders and heads share."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


def dense(sizes: Sequence[int], layer_norm: bool) -> nn.Sequential:
    """Linear, LayerNorm and ReLU from each size to the next."""
    layers: list[nn.Module] = []
    for size_in, size_out in pairwise(sizes):
        layers.append(nn.Linear(size_in, size_out))
        if layer_norm:
            layers.append(nn.LayerNorm(size_out))
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers)


class QHead(nn.Module):
    """Action values from features; when dueling, as a state value plus centred advantages."""

    def __init__(self, size: int, num_actions: int, hidden: Sequence[int], dueling: bool, layer_norm: bool) -> None:
        super().__init__()
        sizes = [size, *hidden]

        def stream(outputs: int) -> nn.Module:
            return nn.Sequential(*dense(sizes, layer_norm), nn.Linear(sizes[-1], outputs))

        self.advantage = stream(num_actions)
        self.value = stream(1) if dueling else None

    def forward(self, features: Tensor) -> Tensor:  # [..., F] -> [..., A]
        advantage = self.advantage(features)
        if self.value is None:
            return advantage
        return advantage + (self.value(features) - advantage.mean(-1, keepdim=True))
