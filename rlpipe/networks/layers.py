"""Building blocks that encoders and heads share.

A small network spends most of its time in Python, so these blocks make as few calls as they can.
"""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlpipe.networks.choices import forbid


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put the module in evaluation mode for the block, and then restore each layer's own mode.

    Calling `train()` afterwards would be wrong for a pretrained layer that is meant to stay in evaluation mode.
    """
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, is_training in modes.items():
            layer.training = is_training


class Dense(nn.Module):
    """An MLP with these layer sizes. Each layer is a Linear, an optional LayerNorm and a ReLU."""

    def __init__(self, sizes: Sequence[int], layer_norm: bool) -> None:
        super().__init__()
        self._layers: list[tuple[nn.Linear, nn.LayerNorm | None]] = []
        for index, (size_in, size_out) in enumerate(pairwise(sizes)):
            linear, norm = nn.Linear(size_in, size_out), nn.LayerNorm(size_out) if layer_norm else None
            self.add_module(f"linear{index}", linear)
            self.add_module(f"norm{index}", norm)
            self._layers.append((linear, norm))

    def forward(self, x: Tensor) -> Tensor:  # [..., sizes[0]] -> [..., sizes[-1]]
        for linear, norm in self._layers:
            x = F.linear(x, linear.weight, linear.bias)
            if norm is not None:
                x = torch.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias)
            x = x.relu_()
        return x


def speed_up_eager_acting(module: nn.Module) -> None:
    """Transpose the dense layers' weights in memory, so that a CPU's BLAS need not repack them for each small batch.

    Use it only for a module that acts eagerly. This layout slows down a backward pass or a recording by as much.
    """
    for stack in module.modules():
        for linear, _ in stack._layers if isinstance(stack, Dense) else ():
            linear.weight.data = linear.weight.data.t().contiguous().t()


class ValueHead(nn.Module):
    """A head whose values are measured in the reward unit, and which can rescale them when that unit changes."""

    def outputs(self) -> list[nn.Linear]:
        """The output layers. Multiplying their weights and biases by a factor multiplies the values by it."""
        raise NotImplementedError

    def scale_values(self, factor: Tensor) -> None:  # []
        for output in self.outputs():
            for parameter in output.parameters():
                parameter.mul_(factor)


class QHead(ValueHead):
    """Action values from features; when dueling, as a state value plus centred advantages."""

    shift: Tensor | None

    def __init__(self, size: int, num_actions: int, hidden: Sequence[int], dueling: bool, layer_norm: bool) -> None:
        super().__init__()
        sizes = [size, *hidden]
        # The state's value is the last output. Without hidden layers, one linear layer computes both streams.
        widths = [num_actions, 1] if dueling and hidden else [num_actions + dueling]
        self._streams = [(Dense(sizes, layer_norm) if hidden else None, nn.Linear(sizes[-1], w)) for w in widths]
        for index, (layers, output) in enumerate(self._streams):
            self.add_module(f"hidden{index}", layers)
            self.add_module(f"output{index}", output)
        shift = torch.tensor([[-1 / num_actions]] * num_actions + [[1.0]])  # outputs -> value - mean advantage
        self.register_buffer("shift", shift if dueling else None, persistent=False)

    def outputs(self) -> list[nn.Linear]:
        return [output for _, output in self._streams]

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:  # [..., F], [..., A] -> [..., A]
        parts = [
            F.linear(features if layers is None else layers(features), output.weight, output.bias)
            for layers, output in self._streams
        ]
        outputs, shift = parts[0] if len(parts) == 1 else torch.cat(parts, -1), self.shift
        if shift is None or mask is None:
            return forbid(outputs, mask) if shift is None else outputs[..., :-1] + outputs @ shift
        advantage, value = outputs[..., :-1], outputs[..., -1:]
        mean = (advantage * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)  # of the allowed actions alone
        return forbid(value + advantage - mean, mask)
