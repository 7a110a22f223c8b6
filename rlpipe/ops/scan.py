"""Linear recurrences without a loop over time."""

from typing import Any

import torch
from torch import Tensor


def linear_scan(decay: Tensor, drive: Tensor) -> Tensor:
    """`h[t] = decay[t] * h[t - 1] + drive[t]` from a state of zeros, as `[T, ...]`. Both may be complex.

    Its work grows linearly with T, and its number of kernels with log T (Blelloch, 1990).

    Args:
        decay: `[T, ...]`, with as many axes as `drive`. All but the first may be broadcast.
        drive: `[T, ...]`.
    """
    return _Scan.apply(decay, drive)


class _Scan(torch.autograd.Function):
    """The gradient is the same recurrence, backwards in time."""

    @staticmethod
    def forward(ctx: Any, decay: Tensor, drive: Tensor) -> Tensor:
        states = _scan_(decay, drive.clone())
        ctx.save_for_backward(decay, states)
        return states

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        decay, states = ctx.saved_tensors
        grad = _scan_(decay.conj_physical().roll(-1, 0).flip(0), grad.flip(0)).flip(0)
        later = (grad[1:] * states[:-1].conj_physical()).sum_to_size(decay[1:].shape)
        return torch.cat([torch.zeros_like(decay[:1]), later]), grad


def _scan_(decay: Tensor, h: Tensor) -> Tensor:
    """Scan in place: merge each pair of steps, solve that problem of half the length, and fill in the other steps."""
    if len(h) > 1:
        h[1::2].addcmul_(decay[1::2], h[:-1:2])
        _scan_(decay[1::2] * decay[:-1:2], h[1::2])
        h[2::2].addcmul_(decay[2::2], h[1:-1:2])
    return h
