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
        self._options: dict[str, Any] = {"lr": lr, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": eps}
        self._state = [
            {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p), "step": p.new_zeros(())}
            for p in self._parameters
        ]

    @torch.no_grad()
    def step(self) -> None:
        live = [
            (p, p.grad, *s.values()) for p, s in zip(self._parameters, self._state, strict=True) if p.grad is not None
        ]
        parameters, grads, means, squares, steps = map(list, zip(*live, strict=True))
        torch._foreach_add_(steps, 1)
        torch._fused_adam_(parameters, grads, means, squares, [], steps, amsgrad=False, maximize=False, **self._options)

    def state_dict(self) -> dict[str, Any]:
        return {"state": dict(enumerate(self._state))}
