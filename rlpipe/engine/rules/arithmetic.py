"""Rules for reductions, and for the elementwise operators that need more than a formula."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from rlpipe.engine import formulas
from rlpipe.engine.kernels import reductions
from rlpipe.engine.kernels.pointwise import apply
from rlpipe.engine.kernels.reductions import reduce
from rlpipe.engine.native.language import Value
from rlpipe.engine.native.maths import exp, maximum, minimum, sqrt
from rlpipe.engine.plan import Plan
from rlpipe.engine.rules.registry import RULES, need, rule
from rlpipe.engine.views import View, views_in


@rule("pow")
def _pow(plan: Plan, out: View, x: View, exponent: float) -> None:
    need(out.dtype.is_floating_point and isinstance(x, View) and exponent in formulas.POWERS)
    apply(plan, formulas.POWERS[exponent], out, x)


@rule("bitwise_not")
def _invert(plan: Plan, out: View, x: View) -> None:
    apply(plan, formulas.TESTS["logical_not"] if x.dtype == torch.bool else operator.invert, out, x)


def _squared_error(a: Value, b: Value) -> Value:
    return (a - b) * (a - b)


@rule("mse_loss")
def _mse_loss(plan: Plan, out: View, x: View, target: View, reduction: int = 1) -> None:
    """`reduction` is torch's code: 0 for none, 1 for the mean and 2 for the sum."""
    need(x.shape == target.shape)
    errors = View.new(x.shape, out.dtype) if reduction else out
    apply(plan, _squared_error, errors, x, target)
    if reduction:
        RULES["mean" if reduction == 1 else "sum"](plan, out, errors)


def _error_slope(grad: Value, x: Value, target: Value, factor: Value) -> Value:
    return factor * (x - target) * grad


@rule("mse_loss_backward")
def _mse_loss_backward(plan: Plan, out: View, grad: View, x: View, target: View, reduction: int) -> None:
    apply(plan, _error_slope, out, grad, x, target, 2 / x.size if reduction == 1 else 2)


def _with_all_axes(out: View, x: View, dims: Sequence[int] | int | None) -> View:
    """View `out`, the result of reducing `x`, as with `keepdim=True`."""
    rank = len(x.shape)
    if len(out.shape) < rank:
        for axis in sorted(dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))):
            out = out.unsqueeze(axis)
    return out


def _as_floats(view: View) -> View:  # complex [...] -> [..., 2]
    need(view.dtype == torch.complex64 and not view.is_conjugate)
    return View(view.buffer, torch.float32, 2 * view.offset, (*view.shape, 2), (*(2 * s for s in view.strides), 1))


@rule("sum")
def _sum(plan: Plan, out: View, x: View, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> None:
    out = _with_all_axes(out, x, dim)
    out, x = (_as_floats(out), _as_floats(x)) if x.dtype.is_complex else (out, x)
    reduce(plan, out, [x])


@rule("mean")
def _mean(plan: Plan, out: View, x: View, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> None:
    reduce(plan, _with_all_axes(out, x, dim), [x])
    apply(plan, operator.truediv, out, out, x.size // out.size)


@rule("dot")
def _dot(plan: Plan, out: View, a: View, b: View) -> None:
    reduce(plan, out.unsqueeze(0), [a, b], term=operator.mul)


@rule("linalg_vector_norm")
def _norm(plan: Plan, out: View, x: View, ord: float = 2, dim: Any = None, keepdim: bool = False) -> None:
    need(ord == 2)
    reduce(plan, _with_all_axes(out, x, dim), [x], term=formulas.POWERS[2])
    apply(plan, sqrt, out, out)


@rule("_foreach_norm")
def _norms(plan: Plan, outs: Any, parts: Sequence[View], ord: float = 2) -> None:
    for out, part in zip(views_in(outs), parts, strict=True):
        need(part.size)
        _norm(plan, out, part, ord)


def _extreme(combine: Any, plan: Plan, out: View, x: View, dim: Any = None, keepdim: bool = False) -> None:
    reduce(plan, _with_all_axes(out, x, dim), [x], combine)


def _any_or_all(combine: Any, plan: Plan, out: View, x: View, dim: Any = None, keepdim: bool = False) -> None:
    need(x.dtype == torch.bool and dim != ())  # `any` and `all` reduce no axis for `dim=()`, unlike the others
    _extreme(combine, plan, out, x, dim)


def _located(largest: bool, plan: Plan, outs: Any, x: View, dim: Any = None, keepdim: bool = False) -> None:
    """`max` and `min`. Along one axis, they also give the index."""
    if dim is None:
        return _extreme(maximum if largest else minimum, plan, outs, x)
    need(isinstance(dim, int) and x.shape)
    value, index = (_with_all_axes(out, x, dim) for out in outs)
    reductions.locate(plan, value, index, x, dim, largest)


def _index_of(largest: bool, plan: Plan, out: View, x: View, dim: int | None = None, keepdim: bool = False) -> None:
    need(dim is not None)
    _located(largest, plan, (View.new(out.shape, x.dtype), out), x, dim)


for _name, _function, _choices in [
    (("amax", "amin"), _extreme, (maximum, minimum)),
    (("any", "all"), _any_or_all, (maximum, minimum)),
    (("max", "min"), _located, (True, False)),
    (("argmax", "argmin"), _index_of, (True, False)),
]:
    RULES |= {name: functools.partial(_function, choice) for name, choice in zip(_name, _choices, strict=True)}


def _reduced(plan: Plan, dim: int, *operands: View, **how: Any) -> View:
    need(operands[0].shape)
    out = View.new(operands[0].narrow(dim, 0, 1).shape, operands[0].dtype)
    reduce(plan, out, operands, **how)
    return out


def _exp_of_difference(x: Value, largest: Value) -> Value:
    return exp(x - largest)


@rule("_softmax")
def _softmax(plan: Plan, out: View, x: View, dim: int, half_to_float: bool) -> None:
    apply(plan, _exp_of_difference, out, x, _reduced(plan, dim, x, combine=maximum))
    apply(plan, operator.truediv, out, out, _reduced(plan, dim, out))


@rule("_log_softmax")
def _log_softmax(plan: Plan, out: View, x: View, dim: int, half_to_float: bool) -> None:
    largest = _reduced(plan, dim, x, combine=maximum)
    apply(plan, operator.sub, out, x, largest)
    apply(plan, exp, shares := View.new(out.shape, out.dtype), out)
    total = _reduced(plan, dim, shares)
    apply(plan, formulas.REAL["log"], total, total)
    apply(plan, operator.sub, out, out, total)


def _softmax_slope(grad: Value, y: Value, total: Value) -> Value:
    return (grad - total) * y


def _log_softmax_slope(grad: Value, chance: Value, total: Value) -> Value:
    return grad - chance * total


@rule("_softmax_backward_data")
def _softmax_backward(plan: Plan, out: View, grad: View, y: View, dim: int, _: Any) -> None:
    apply(plan, _softmax_slope, out, grad, y, _reduced(plan, dim, grad, y, term=operator.mul))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(plan: Plan, out: View, grad: View, y: View, dim: int, _: Any) -> None:
    apply(plan, exp, out, y)
    apply(plan, _log_softmax_slope, out, grad, out, _reduced(plan, dim, grad))
