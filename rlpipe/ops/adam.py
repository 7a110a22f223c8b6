"""Adam (Kingma and Ba, 2015), without the machinery of `torch.optim.Optimizer`.

That class's constructor imports torch's compiler, which adds seconds to every start, and its hooks take a tenth of a
small network's update. We inherit from it only because torch's schedulers require that.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from rlpipe.compat.kernels import adam_step_, scale_


class Adam(torch.optim.Optimizer):
    native: Callable[..., bool] | None = None  # a kernel that a learner may set; it returns False if it does not apply

    def __init__(self, parameters: Iterable[Tensor], lr: float, eps: float) -> None:
        self._parameters = list(parameters)
        self.defaults = {"lr": lr, "eps": eps, "betas": (0.9, 0.999)}
        self.param_groups = [{"params": self._parameters, **self.defaults}]
        self._step = self._parameters[0].new_zeros(())

    @functools.cached_property
    def _moments(self) -> list[list[Tensor]]:
        return [[torch.zeros_like(p) for p in self._parameters] for _ in ("mean", "square")]

    @functools.cached_property
    def _count(self) -> Any:
        """A NumPy view of the step count on a CPU. NumPy updates it much faster than torch does."""
        return self._step.numpy()

    def step(self, clipping: float = 1) -> None:  # type: ignore[override]
        """Make one update, after multiplying the gradients by `clipping`."""
        grads = [torch.zeros_like(p) if (grad := p.grad) is None else grad for p in self._parameters]
        tensors = [self._parameters, grads, *self._moments]
        (group,) = self.param_groups
        lr, eps, (beta1, beta2) = group["lr"], group["eps"], group["betas"]
        if not self.native:
            self._step.add_(1)
        else:
            self._count[()] = step = float(self._count) + 1
            rate, correction = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
            if self.native(tensors, clipping, rate, correction, 1 - beta1, 1 - beta2, eps):
                return
        with torch.no_grad():
            if clipping != 1:
                scale_(grads, clipping)
            adam_step_(tensors, self._step, lr=lr, beta1=beta1, beta2=beta2, eps=eps)

    def state_dict(self) -> dict[str, Any]:
        pairs = enumerate(zip(*self._moments, strict=True))
        state = {i: {"exp_avg": m, "exp_avg_sq": s, "step": self._step} for i, (m, s) in pairs}
        return {"state": state, "param_groups": [self.param_groups[0] | {"params": list(state)}]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for index, slots in self.state_dict()["state"].items():
            for name, tensor in slots.items():
                tensor.copy_(state_dict["state"].get(index, {}).get(name, 0))  # torch's Adam saves none before step 1
        for saved in state_dict.get("param_groups", []):
            self.param_groups[0] |= saved | {"params": self._parameters}
