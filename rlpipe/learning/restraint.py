"""Keeps a policy that was taken over as it is while its critic is fitted, and then lets it move more and more."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from rlpipe.algorithms.takeover import CRITICS
from rlpipe.compat.kernels import copy_, lerp_
from rlpipe.spec.config import FineTuningConfig

# A critic knows only what has been tried, so an actor that begins to follow it overshoots, until the runners have shown
# the critic its error. The average of the weights, which is what is evaluated and saved, must let that pass.
AVERAGE_POWER = 4


class Restraint:
    """It takes back a share of each step after that was made, so it works with any loss and any optimiser."""

    def __init__(self, module: nn.Module, config: FineTuningConfig, power: int = 1) -> None:
        """The share that the actor keeps rises from 0 to 1 along the ramp, raised to this `power`."""
        self._hold, self._ramp, self._power = config.hold_steps, config.ramp_steps, power
        self._actor = [p.detach() for name, p in module.named_parameters() if name.partition(".")[0] not in CRITICS]
        self._before: list[torch.Tensor] = []

    @contextlib.contextmanager
    def at(self, steps: int) -> Iterator[None]:
        """For a block that moves the module's weights, when the run has come so far."""
        if steps >= self._hold + self._ramp or not self._actor:
            yield
            return
        self._before = self._before or [torch.empty_like(p) for p in self._actor]
        copy_(self._before, self._actor)
        yield
        if steps <= self._hold:
            copy_(self._actor, self._before)
        else:
            lerp_(self._actor, self._before, 1 - ((steps - self._hold) / self._ramp) ** self._power)
