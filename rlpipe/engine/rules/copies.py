"""Rules for operators that copy, fill or rearrange.

Most ignore options such as `dtype`, because the view of the result already reflects them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from rlpipe.engine.kernels.pointwise import copy
from rlpipe.engine.plan import Plan
from rlpipe.engine.rules.registry import RULES, Rule, need, rule
from rlpipe.engine.views import View


@rule("clone", "_to_copy", "lift_fresh_copy")
def _clone(plan: Plan, out: View, x: View, **_: Any) -> None:
    copy(plan, out, x)


@rule("copy", "fill", "full_like")
def _overwrite(plan: Plan, out: View, _: View, source: View | float, non_blocking: bool = False, **__: Any) -> None:
    copy(plan, out, source)


@rule("conj_physical", "_conj_physical")
def _conjugate(plan: Plan, out: View, x: View) -> None:
    copy(plan, out, replace(x, is_conjugate=x.dtype.is_complex and not x.is_conjugate))


def _filled(number: float | None) -> Rule:
    """A rule that fills the result with the number, or with the operator's last argument if the number is None."""
    return lambda plan, out, *arguments, **_: copy(plan, out, arguments[-1] if number is None else number)


RULES |= dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], _filled(0))
RULES |= dict.fromkeys(["ones", "ones_like", "new_ones"], _filled(1))
RULES |= dict.fromkeys(["full", "new_full", "scalar_tensor"], _filled(None))


@rule("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
def _nothing(plan: Plan, out: View, *_: Any, **__: Any) -> None:
    pass


@rule("arange")
def _arange(plan: Plan, out: View, *ends: float, **_: Any) -> None:
    copy(plan, out, View.holding(torch.arange(*ends, dtype=out.dtype)))


@rule("cat")
def _cat(plan: Plan, out: View, parts: Sequence[View], dim: int = 0) -> None:
    start = 0
    for part in (part for part in parts if part.size):
        copy(plan, out.narrow(dim, start, part.shape[dim]), part)
        start += part.shape[dim]


@rule("stack")
def _stack(plan: Plan, out: View, parts: Sequence[View], dim: int = 0) -> None:
    _cat(plan, out, [part.unsqueeze(dim) for part in parts], dim)


@rule("flip")
def _flip(plan: Plan, out: View, x: View, dims: Sequence[int]) -> None:
    for dim in dims if x.shape else ():
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], step=-1)
    copy(plan, out, x)


@rule("roll")
def _roll(plan: Plan, out: View, x: View, shifts: Sequence[int], dims: Sequence[int] = ()) -> None:
    need(len(dims) == 1)
    (dim,), moved = dims, shifts[0] % x.shape[dims[0]]
    _cat(plan, out, [x.narrow(dim, x.shape[dim] - moved, moved), x.narrow(dim, 0, x.shape[dim] - moved)], dim)


@rule("constant_pad_nd")
def _pad(plan: Plan, out: View, x: View, pad: Sequence[int], value: float = 0) -> None:
    """A negative amount crops."""
    copy(plan, out, value)
    for axis, before in enumerate(pad[::2], 1):
        length = max(0, min(x.shape[-axis] - max(0, -before), out.shape[-axis] - max(0, before)))
        out, x = out.narrow(-axis, max(0, before), length), x.narrow(-axis, max(0, -before), length)
    copy(plan, out, x)


@rule("slice_backward")
def _slice_backward(plan: Plan, out: View, grad: View, _: Any, dim: int, start: int, end: int, step: int) -> None:
    copy(plan, out, 0)
    copy(plan, out.narrow(dim, slice(start, end).indices(out.shape[dim])[0], grad.shape[dim], step), grad)


@rule("select_backward")
def _select_backward(plan: Plan, out: View, grad: View, sizes: Any, dim: int, index: int) -> None:
    _slice_backward(plan, out, grad.unsqueeze(dim), sizes, dim, index, out.shape[dim], 1)
