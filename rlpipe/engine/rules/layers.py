"""Rules for products, layer normalisation, convolutions, and the halving of images."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from rlpipe.engine.kernels import convolutions, reductions
from rlpipe.engine.kernels.convolutions import Window
from rlpipe.engine.kernels.pointwise import apply, contiguous
from rlpipe.engine.kernels.products import matrix_product
from rlpipe.engine.kernels.reductions import reduce
from rlpipe.engine.native.language import Value
from rlpipe.engine.plan import NO_ACTIVATION, Activation, Plan
from rlpipe.engine.rules.registry import need, need_float32, rule
from rlpipe.engine.views import View, views_in

_CHANNELS_LAST = 0, 2, 3, 1
_MOST_MATRICES = 16  # the largest batch of a `bmm`, since each of its matrices needs steps of its own


@rule("mm")
def _mm(plan: Plan, out: View, a: View, b: View, *, activation: Activation = NO_ACTIVATION) -> None:
    need_float32(out, a, b)
    need(out.is_contiguous)
    matrix_product(plan, out, a, b, None, activation)


@rule("addmm")
def _addmm(plan: Plan, out: View, bias: View, a: View, b: View, *, activation: Activation = NO_ACTIVATION) -> None:
    need_float32(out, bias, a, b)
    need(out.is_contiguous and out.buffer is not bias.buffer)
    if bias.shape == out.shape[1:]:
        return matrix_product(plan, out, a, b, contiguous(plan, bias), activation)
    need(activation == NO_ACTIVATION)
    matrix_product(plan, out, a, b)
    apply(plan, operator.add, out, out, bias)


@rule("bmm")
def _bmm(plan: Plan, out: View, a: View, b: View) -> None:
    need(out.shape[0] <= _MOST_MATRICES)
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
    need_float32(outs, x, weight, bias)
    need(all(out.is_contiguous for out in outs) and not activation.gate)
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
    need_float32(outs, grad, x, mean, scale, weight)
    need(all(out.is_contiguous for out in views_in(outs)))
    width = math.prod(shape)
    inputs = [_in_rows(plan, *pair) for pair in [(grad, width), (x, width), (mean, 1), (scale, 1)]]
    reductions.layer_norm_backward(plan, [out and _in_rows(plan, out, width) for out in outs], *inputs, weight)  # type: ignore[call-arg]


def _as_image(view: View) -> View:  # [N, C, H, W] or [N, C, W] -> [N, H, W, C]
    need(len(view.shape) in (3, 4))
    return (view if len(view.shape) == 4 else view.unsqueeze(2)).permute(*_CHANNELS_LAST)


def _window(filters: View, stride: Any, padding: Any, dilation: Any, transposed: bool, _: Any, groups: int) -> Window:
    need(set(dilation) == {1} and not transposed and groups == 1)
    if len(filters.shape) == 3:
        return Window((1, filters.shape[2]), (1, *stride), (0, *padding))
    return Window(filters.shape[2:], (stride[0], stride[-1]), (padding[0], padding[-1]))


@rule("convolution")
def _convolution(
    plan: Plan, out: View, x: View, filters: View, bias: View | None, *how: Any, activation: Activation = NO_ACTIVATION
) -> None:
    need_float32(out, x, filters, bias)
    need(not activation.gate)
    views = _as_image(out), _as_image(x), _as_image(filters)
    convolutions.convolve(plan, *views, bias, _window(filters, *how), activation)


@rule("convolution_backward")
def _convolution_backward(
    plan: Plan, outs: Sequence[View | None], grad: View, x: View, filters: View, _: Any, *how: Any
) -> None:
    need_float32(outs, grad, x, filters)
    (of_x, of_filters, of_bias), window = outs, _window(filters, *how[:-1])
    grad = contiguous(plan, _as_image(grad))
    if of_x:
        convolutions.image_gradient(plan, _as_image(of_x), grad, _as_image(filters), window)
    if of_filters:
        convolutions.filter_gradient(plan, _as_image(of_filters), grad, _as_image(x), window)
    if of_bias:
        reduce(plan, of_bias.unsqueeze(0), [_in_rows(plan, grad, of_bias.size)])


def _mean_of_bytes(a: Value, b: Value) -> Value:
    """Average the four lowest bytes of `a` with those of `b`, byte by byte, and round up."""
    return (a | b) - (((a ^ b) & 0xFEFEFEFE) >> 1)


def _mean_of_square(*corners: Value) -> Value:
    return _mean_of_bytes(_mean_of_bytes(*corners[:2]), _mean_of_bytes(*corners[2:]))


def _mean_of_pairs(upper: Value, lower: Value) -> Value:
    return _mean_of_square(upper, upper >> 32, lower, lower >> 32)


@rule("upsample_bilinear2d")
def _halve(plan: Plan, out: View, x: View, size: Sequence[int], align_corners: bool, *scales: float | None) -> None:
    """Halve the height and width of an image of bytes.

    As in torch, the result is rounded twice: after averaging along a row, and again after averaging two rows.
    """
    need(x.dtype == torch.uint8 and x.shape[2:] == (2 * size[0], 2 * size[1]) and not (align_corners or any(scales)))
    out, x = _as_image(out), _as_image(x)
    if x.shape[3] == 4 and x.is_contiguous and out.is_contiguous and x.offset % 8 == 0:  # a pixel is one int32
        rows, columns = x.shape[0] * size[0], size[1]
        pairs = [
            View(x.buffer, torch.int64, x.offset // 8 + i * columns, (rows, columns), (2 * columns, 1)) for i in (0, 1)
        ]
        return apply(plan, _mean_of_pairs, View(out.buffer, torch.int32, 0, (rows, columns), (columns, 1)), *pairs)
    corners = [x.narrow(1, i, size[0], 2).narrow(2, j, size[1], 2) for i in (0, 1) for j in (0, 1)]
    apply(plan, _mean_of_square, out, *corners)
