"""How each of torch's operators becomes native steps.

A rule is called with the plan, the operator's results, and then the operator's own arguments, with views in the
place of tensors. It raises Unsupported for a case that it does not cover, and torch then runs that call.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from rlpipe.engine import formulas
from rlpipe.engine.kernels import convolutions, indexing, reductions
from rlpipe.engine.kernels.convolutions import Window
from rlpipe.engine.kernels.pointwise import apply, contiguous, copy, scalar
from rlpipe.engine.kernels.products import matrix_product
from rlpipe.engine.kernels.reductions import reduce
from rlpipe.engine.native.language import Value
from rlpipe.engine.native.maths import exp, maximum, minimum, sqrt
from rlpipe.engine.plan import NO_ACTIVATION, Activation, Plan, Unsupported
from rlpipe.engine.views import View, views_in

Rule = Callable[..., None]
RULES: dict[str, Rule] = {}
_CHANNELS_LAST = 0, 2, 3, 1
_MOST_MATRICES = 16  # of a batched product; each is a step of its own


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _need(condition: Any) -> None:
    if not condition:
        raise Unsupported


def _need_float32(*nest: Any) -> None:
    _need(all(view.dtype == torch.float32 for view in views_in(nest)))


# Copies. The options of these operators, such as the dtype, show in their result.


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
    _need(len(dims) == 1)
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


# Operators on entries that `formulas` cannot express alone.


@rule("pow")
def _pow(plan: Plan, out: View, x: View, exponent: float) -> None:
    _need(out.dtype.is_floating_point and isinstance(x, View) and exponent in formulas.POWERS)
    apply(plan, formulas.POWERS[exponent], out, x)


@rule("bitwise_not")
def _invert(plan: Plan, out: View, x: View) -> None:
    apply(plan, formulas.TESTS["logical_not"] if x.dtype == torch.bool else operator.invert, out, x)


def _squared_error(a: Value, b: Value) -> Value:
    return (a - b) * (a - b)


@rule("mse_loss")
def _mse_loss(plan: Plan, out: View, x: View, target: View, reduction: int = 1) -> None:
    """The reductions are numbered: none, mean and sum."""
    _need(x.shape == target.shape)
    errors = View.new(x.shape, out.dtype) if reduction else out
    apply(plan, _squared_error, errors, x, target)
    if reduction:
        RULES["mean" if reduction == 1 else "sum"](plan, out, errors)


def _error_slope(grad: Value, x: Value, target: Value, factor: Value) -> Value:
    return factor * (x - target) * grad


@rule("mse_loss_backward")
def _mse_loss_backward(plan: Plan, out: View, grad: View, x: View, target: View, reduction: int) -> None:
    apply(plan, _error_slope, out, grad, x, target, 2 / x.size if reduction == 1 else 2)


# Reductions.


def _with_all_axes(out: View, x: View, dims: Sequence[int] | int | None) -> View:
    """The result of a reduction of `x`, with an axis of length 1 for each that it has lost."""
    rank = len(x.shape)
    if len(out.shape) < rank:
        for axis in sorted(dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))):
            out = out.unsqueeze(axis)
    return out


def _as_floats(view: View) -> View:  # complex [...] -> [..., 2]
    _need(view.dtype == torch.complex64 and not view.is_conjugate)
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
    _need(ord == 2)
    reduce(plan, _with_all_axes(out, x, dim), [x], term=formulas.POWERS[2])
    apply(plan, sqrt, out, out)


@rule("_foreach_norm")
def _norms(plan: Plan, outs: Any, parts: Sequence[View], ord: float = 2) -> None:
    for out, part in zip(views_in(outs), parts, strict=True):
        _need(part.size)
        _norm(plan, out, part, ord)


def _extreme(combine: Any, plan: Plan, out: View, x: View, dim: Any = None, keepdim: bool = False) -> None:
    reduce(plan, _with_all_axes(out, x, dim), [x], combine)


def _any_or_all(combine: Any, plan: Plan, out: View, x: View, dim: Any = None, keepdim: bool = False) -> None:
    _need(x.dtype == torch.bool and dim != ())  # for these two, no axes means none, and not all
    _extreme(combine, plan, out, x, dim)


def _located(largest: bool, plan: Plan, outs: Any, x: View, dim: Any = None, keepdim: bool = False) -> None:
    """`max` and `min`. Along one axis, they also give the index."""
    if dim is None:
        return _extreme(maximum if largest else minimum, plan, outs, x)
    _need(isinstance(dim, int) and x.shape)
    value, index = (_with_all_axes(out, x, dim) for out in outs)
    reductions.locate(plan, value, index, x, dim, largest)


def _index_of(largest: bool, plan: Plan, out: View, x: View, dim: int | None = None, keepdim: bool = False) -> None:
    _need(dim is not None)
    _located(largest, plan, (View.new(out.shape, x.dtype), out), x, dim)


for _name, _function, _choices in [
    (("amax", "amin"), _extreme, (maximum, minimum)),
    (("any", "all"), _any_or_all, (maximum, minimum)),
    (("max", "min"), _located, (True, False)),
    (("argmax", "argmin"), _index_of, (True, False)),
]:
    RULES |= {name: functools.partial(_function, choice) for name, choice in zip(_name, _choices, strict=True)}


def _reduced(plan: Plan, dim: int, *operands: View, **how: Any) -> View:
    _need(operands[0].shape)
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


# Indexing.


@rule("gather")
def _gather(plan: Plan, out: View, x: View, dim: int, index: View, *, sparse_grad: bool = False) -> None:
    _need(x.shape and len(x.shape) == len(index.shape))
    indexing.gather(plan, out, x, dim, index)


@rule("index_select")
def _index_select(plan: Plan, out: View, x: View, dim: int, index: View, wraps: bool = False) -> None:
    _need(x.shape and len(index.shape) == 1)
    for _ in x.shape[dim % len(x.shape) + 1 :]:
        index = index.unsqueeze(-1)
    indexing.gather(plan, out, x, dim, index, wraps)


@rule("index")
def _index(plan: Plan, out: View, x: View, indices: Sequence[View | None]) -> None:
    given = [(dim, index) for dim, index in enumerate(indices) if index]
    _need(len(given) == 1 and given[0][1].dtype in (torch.int64, torch.int32))
    _index_select(plan, out, x, *given[0], wraps=True)


def _scatter(adds: bool, plan: Plan, out: View, x: View, dim: int, index: View, source: View | float) -> None:
    _need(x.shape and len(x.shape) == len(index.shape))
    if out != x:
        copy(plan, out, x)
    indexing.scatter(plan, out, dim, index, source if isinstance(source, View) else scalar(source, out.dtype), adds)


RULES |= {"scatter": functools.partial(_scatter, False), "scatter_add": functools.partial(_scatter, True)}


# Layers.


@rule("mm")
def _mm(plan: Plan, out: View, a: View, b: View, *, activation: Activation = NO_ACTIVATION) -> None:
    _need_float32(out, a, b)
    _need(out.is_contiguous)
    matrix_product(plan, out, a, b, None, activation)


@rule("addmm")
def _addmm(plan: Plan, out: View, bias: View, a: View, b: View, *, activation: Activation = NO_ACTIVATION) -> None:
    _need_float32(out, bias, a, b)
    _need(out.is_contiguous and out.buffer is not bias.buffer)
    if bias.shape == out.shape[1:]:
        return matrix_product(plan, out, a, b, contiguous(plan, bias), activation)
    _need(activation == NO_ACTIVATION)
    matrix_product(plan, out, a, b)
    apply(plan, operator.add, out, out, bias)


@rule("bmm")
def _bmm(plan: Plan, out: View, a: View, b: View) -> None:
    _need(out.shape[0] <= _MOST_MATRICES)
    for i in range(out.shape[0]):
        _mm(plan, *(view.laid_out(view.shape[1:], view.strides[1:], i * view.strides[0]) for view in (out, a, b)))


def _in_rows(plan: Plan, view: View, width: int) -> View:  # -> [N, width]
    return contiguous(plan, view).reshape(view.size // width, width)


@rule("native_layer_norm")
def _layer_norm(
    plan: Plan,
    outs: Sequence[View],
    x: View,
    shape: Sequence[int],
    weight: View | None,
    bias: View | None,
    eps: float,
    *,
    activation: Activation = NO_ACTIVATION,
) -> None:
    _need_float32(outs, x, weight, bias)
    _need(all(out.is_contiguous for out in outs) and not activation.gate)
    width = math.prod(shape)
    results = [_in_rows(plan, out, columns) for out, columns in zip(outs, (width, 1, 1), strict=True)]
    reductions.layer_norm(plan, results, _in_rows(plan, x, width), weight, bias, eps, activation.rectifies)


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    plan: Plan,
    outs: Sequence[View | None],
    grad: View,
    x: View,
    shape: Sequence[int],
    mean: View,
    scale: View,
    weight: View | None,
    *_: Any,
) -> None:
    _need_float32(outs, grad, x, mean, scale, weight)
    _need(all(out.is_contiguous for out in views_in(outs)))
    width = math.prod(shape)
    inputs = [_in_rows(plan, *pair) for pair in [(grad, width), (x, width), (mean, 1), (scale, 1)]]
    reductions.layer_norm_backward(plan, [out and _in_rows(plan, out, width) for out in outs], *inputs, weight)  # type: ignore[call-arg]


def _as_image(view: View) -> View:  # [N, C, H, W] or [N, C, W] -> [N, H, W, C]
    _need(len(view.shape) in (3, 4))
    return (view if len(view.shape) == 4 else view.unsqueeze(2)).permute(*_CHANNELS_LAST)


def _window(filters: View, stride: Any, padding: Any, dilation: Any, transposed: bool, _: Any, groups: int) -> Window:
    _need(set(dilation) == {1} and not transposed and groups == 1)
    if len(filters.shape) == 3:
        return Window((1, filters.shape[2]), (1, *stride), (0, *padding))
    return Window(filters.shape[2:], (stride[0], stride[-1]), (padding[0], padding[-1]))


@rule("convolution")
def _convolution(
    plan: Plan, out: View, x: View, filters: View, bias: View | None, *how: Any, activation: Activation = NO_ACTIVATION
) -> None:
    _need_float32(out, x, filters, bias)
    _need(not activation.gate)
    views = _as_image(out), _as_image(x), _as_image(filters)
    convolutions.convolve(plan, *views, bias, _window(filters, *how), activation)


@rule("convolution_backward")
def _convolution_backward(
    plan: Plan, outs: Sequence[View | None], grad: View, x: View, filters: View, _: Any, *how: Any
) -> None:
    _need_float32(outs, grad, x, filters)
    (of_x, of_filters, of_bias), window = outs, _window(filters, *how[:-1])
    grad = contiguous(plan, _as_image(grad))
    if of_x:
        convolutions.image_gradient(plan, _as_image(of_x), grad, _as_image(filters), window)
    if of_filters:
        convolutions.filter_gradient(plan, _as_image(of_filters), grad, _as_image(x), window)
    if of_bias:
        reduce(plan, of_bias.unsqueeze(0), [_in_rows(plan, grad, of_bias.size)])


def _mean_of_bytes(a: Value, b: Value) -> Value:
    """The means of the four lowest pairs of bytes, each rounded up."""
    return (a | b) - (((a ^ b) & 0xFEFEFEFE) >> 1)


def _mean_of_square(*corners: Value) -> Value:
    return _mean_of_bytes(_mean_of_bytes(*corners[:2]), _mean_of_bytes(*corners[2:]))


def _mean_of_pairs(upper: Value, lower: Value) -> Value:
    return _mean_of_square(upper, upper >> 32, lower, lower >> 32)


@rule("upsample_bilinear2d")
def _halve(plan: Plan, out: View, x: View, size: Sequence[int], align_corners: bool, *scales: float | None) -> None:
    """Bytes are rounded as torch rounds them: after the mean along a row, and again after that of two rows."""
    _need(x.dtype == torch.uint8 and x.shape[2:] == (2 * size[0], 2 * size[1]) and not (align_corners or any(scales)))
    out, x = _as_image(out), _as_image(x)
    if x.shape[3] == 4 and x.is_contiguous and out.is_contiguous and x.offset % 8 == 0:  # a pixel is one int32
        rows, columns = x.shape[0] * size[0], size[1]
        pairs = [
            View(x.buffer, torch.int64, x.offset // 8 + i * columns, (rows, columns), (2 * columns, 1)) for i in (0, 1)
        ]
        return apply(plan, _mean_of_pairs, View(out.buffer, torch.int32, 0, (rows, columns), (columns, 1)), *pairs)
    corners = [x.narrow(1, i, size[0], 2).narrow(2, j, size[1], 2) for i in (0, 1) for j in (0, 1)]
    apply(plan, _mean_of_square, out, *corners)
