"""Adam (Kingma and Ba, 2015), without `torch.optim.Optimizer` around it.

That class imports torch's compiler, which adds seconds to every start, and its hooks cost a small network a
tenth of each update.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rlpipe.compat.kernels import adam_step_


class Adam:
    def __init__(self, parameters: Iterable[Tensor], lr: float, eps: float) -> None:
        self._parameters = list(parameters)
        self.param_groups: list[dict[str, Any]] = [{"params": self._parameters, "lr": lr, "eps": eps}]
        self._step = self._parameters[0].new_zeros(())

    @functools.cached_property
    def _moments(self) -> list[list[Tensor]]:
        return [[torch.zeros_like(p) for p in self._parameters] for _ in ("mean", "square")]

    @torch.no_grad()
    def step(self) -> None:
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        tensors = [self._parameters, grads, *self._moments]
        (group,) = self.param_groups
        adam_step_(tensors, self._step.add_(1), lr=group["lr"], beta1=0.9, beta2=0.999, eps=group["eps"])

    def state_dict(self) -> dict[str, Any]:
        pairs = enumerate(zip(*self._moments, strict=True))
        return {"state": {i: {"exp_avg": m, "exp_avg_sq": s, "step": self._step} for i, (m, s) in pairs}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for index, slots in self.state_dict()["state"].items():
            for name, tensor in slots.items():
                tensor.copy_(state_dict["state"][index][name])
