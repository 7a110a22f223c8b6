"""Moves a copy of a network towards the network, as a target network and a running average do."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from rlpipe.compat.fallbacks import with_fallback
from rlpipe.compat.kernels import lerp_


class Follower:
    """Caches the lists of tensors, since finding them in the modules takes longer than updating them."""

    def __init__(self, copies: Iterable[Tensor], originals: Iterable[Tensor]) -> None:
        self._columns = [list(copies), list(originals)]
        self._pass: Callable[..., bool] | None = None
        self._natively = with_fallback("native kernels", self._try_natively, lambda weight: False)

    def move(self, weight: float) -> None:
        """Set each copy to `copy + weight * (original - copy)`."""
        if not self._natively(weight):
            with torch.no_grad():
                lerp_(self._columns[0], self._columns[1], weight)

    def _try_natively(self, weight: float) -> bool:
        if self._pass is None:
            if not all(tensor.is_cpu for tensor in self._columns[0]):
                return False
            from rlpipe.engine.passes import Pass, follow  # late, since it may not load

            self._pass = Pass(follow)
        return self._pass(self._columns, weight)


def follow_slowly(target: nn.Module, module: nn.Module, weight: float, parts: tuple[str, ...] = ("",)) -> None:
    """Move the target network's parameters towards the module's, by the share `weight` of the gap between them.

    `parts` names the submodules to move, and by default all do. The `Follower` is cached on the target network.
    """
    if "follower" not in vars(target):
        copies, originals = (
            [p for part in parts for p in each.get_submodule(part).parameters()] for each in (target, module)
        )
        vars(target)["follower"] = Follower(copies, originals)
    vars(target)["follower"].move(weight)
