"""torch's fused Adam kernel, without `torch.optim.Optimizer` around it.

That class imports torch's compiler, which adds seconds to every start, and its hooks cost a small network a
tenth of each update.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Adam:
    def __init__(self, parameters: Iterable[Tensor], lr: float, eps: float) -> None:
        self._parameters = list(parameters)
        self._options: dict[str, Any] = {"lr": lr, "beta1": 0.9, "beta2": 0.999, "eps": eps, "weight_decay": 0.0}
        self._means = [torch.zeros_like(p) for p in self._parameters]
        self._squares = [torch.zeros_like(p) for p in self._parameters]
        self._step = self._parameters[0].new_zeros(())

    @torch.no_grad()
    def step(self) -> None:
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        steps = [self._step.add_(1)] * len(grads)
        torch._fused_adam_(
            self._parameters,
            grads,
            self._means,
            self._squares,
            [],
            steps,
            amsgrad=False,
            maximize=False,
            **self._options,
        )

    def state_dict(self) -> dict[str, Any]:
        pairs = enumerate(zip(self._means, self._squares, strict=True))
        return {"state": {i: {"exp_avg": m, "exp_avg_sq": s, "step": self._step} for i, (m, s) in pairs}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for index, slots in self.state_dict()["state"].items():
            for name, tensor in slots.items():
                tensor.copy_(state_dict["state"][index][name])
