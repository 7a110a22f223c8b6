"""The optimiser of the Ape-X paper."""

from collections.abc import Iterable

import torch
from torch import Tensor


class CentredRMSProp(torch.optim.Optimizer):
    """Adds epsilon inside the square root. torch's RMSprop adds it outside, which makes 1.5e-7 act as 2e-14."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, eps: float, decay: float = 0.95) -> None:
        super().__init__(parameters, {"lr": lr, "eps": eps, "decay": decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                grad, state = parameter.grad, self.state[parameter]
                if grad is None:
                    continue
                if not state:
                    state.update(mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
                mean = state["mean"].lerp_(grad, 1 - group["decay"])
                square = state["square"].lerp_(grad.square(), 1 - group["decay"])
                variance = (square - mean.square()).clamp_(min=0)
                parameter.addcdiv_(grad, (variance + group["eps"]).sqrt(), value=-group["lr"])
