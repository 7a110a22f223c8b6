"""torch's private kernels that work on a whole list of tensors in one call, each with a plain fallback.

They matter because a small network's update spends most of its time on the overhead of calls.
"""

from typing import Any

import torch
from torch import Tensor

from rlpipe.compat.fallbacks import with_fallback


def _fused_adam(tensors: list[list[Tensor]], step: Tensor, **options: Any) -> None:
    steps = [step] * len(tensors[0])
    torch._fused_adam_(*tensors, [], steps, amsgrad=False, maximize=False, weight_decay=0.0, **options)  # type: ignore[call-overload]


def _plain_adam(tensors: list[list[Tensor]], step: Tensor, lr: float, beta1: float, beta2: float, eps: float) -> None:
    rate, correction = lr / (1 - beta1**step), (1 - beta2**step).sqrt()
    for parameter, grad, mean, square in zip(*tensors, strict=True):
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad.square(), 1 - beta2)
        parameter.sub_(rate * mean / (square.sqrt() / correction + eps))


def _plain_scale(tensors: list[Tensor], factor: Any) -> None:
    for tensor in tensors:
        tensor.mul_(factor)


def _plain_lerp(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    for tensor, end in zip(tensors, ends, strict=True):
        tensor.lerp_(end, weight)


def _plain_copy(tensors: list[Tensor], sources: list[Tensor]) -> None:
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.copy_(source)


# Each name is looked up at the call, so that a missing one falls back too.
adam_step_ = with_fallback("fused Adam", _fused_adam, _plain_adam)  # takes [parameters, grads, means, squares]
scale_ = with_fallback("fused scaling", lambda tensors, factor: torch._foreach_mul_(tensors, factor), _plain_scale)
lerp_ = with_fallback(
    "fused averaging", lambda tensors, ends, weight: torch._foreach_lerp_(tensors, ends, weight), _plain_lerp
)
copy_ = with_fallback("fused copies", lambda tensors, sources: torch._foreach_copy_(tensors, sources), _plain_copy)
norms = with_fallback(
    "fused norms", lambda tensors: list(torch._foreach_norm(tensors)), lambda tensors: [t.norm() for t in tensors]
)
# torch has no public way to ask whether the CPU multiplies bfloat16 natively. Emulating it is slower than float32.
cpu_has_bfloat16 = with_fallback("bfloat16 on the CPU", lambda: torch.cpu._is_avx512_bf16_supported(), lambda: False)
