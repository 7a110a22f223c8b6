"""For fine-tuning: holds a pretrained actor fixed while its critic learns, and then lets it change gradually."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from rlpipe.algorithms.takeover import CRITICS
from rlpipe.compat.kernels import copy_, lerp_
from rlpipe.spec.config import FineTuningConfig

# A critic is accurate only for actions that have been tried. So an actor that begins to follow it overshoots, until new
# data corrects the critic. The averaged weights are the ones that are evaluated and saved, so their ramp is raised to
# this power, which keeps most of the overshoot out of them.
AVERAGE_POWER = 4


class Restraint:
    """Undoes part of each change to the actor's weights afterwards, so it works with any loss and any optimiser."""

    def __init__(self, module: nn.Module, config: FineTuningConfig, power: int = 1) -> None:
        """The share of a change that the actor keeps is the progress along the ramp, from 0 to 1, raised to `power`."""
        self._hold, self._ramp, self._power = config.hold_steps, config.ramp_steps, power
        self._actor = [p.detach() for name, p in module.named_parameters() if name.partition(".")[0] not in CRITICS]
        self._before: list[torch.Tensor] = []

    @contextlib.contextmanager
    def at(self, steps: int) -> Iterator[None]:
        """Restrain the changes that the block makes to the actor's weights. `steps` is the run's step count."""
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
