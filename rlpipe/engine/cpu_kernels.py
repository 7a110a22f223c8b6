"""Compiled loops for an image's first steps on a CPU. They are torch operators, so that they can be recorded.

Import this late: it loads numba.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from rlpipe.engine.simd import BITS, LANES, add_scaled, differing, trailing_zeros


def can_convolve(shape: tuple[int, ...], filters: int) -> bool:
    return math.prod(shape) >= BITS and filters % LANES == 0


def convolve_foreground(x: Tensor, background: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    """The ReLU of `conv2d(x - background)`, at a cost that grows with the entries that differ.

    From bytes [N, H, W, C], floats [H, W, C] and square filters [F, C, k, k], it gives [N, H', W', F].
    """
    return _Convolve.apply(x.contiguous(), background, weight.permute(2, 3, 1, 0).contiguous(), bias, stride)


def halve(x: Tensor) -> Tensor:  # bytes [N, H, W, C] -> [N, H / 2, W / 2, C]
    """As bilinear interpolation rounds it: the mean of each pair along a row, and then of each pair of rows."""
    return torch.ops.rlpipe.halve(x)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, background: Tensor, taps: Tensor, bias: Tensor, stride: int) -> Tensor:
        features = torch.ops.rlpipe.convolve(x, background, taps, bias, stride).relu_()
        ctx.save_for_backward(x, background, features)
        ctx.sizes = len(taps), stride
        return features

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, background, features = ctx.saved_tensors
        grad = torch.ops.aten.threshold_backward(grad, features, 0)
        taps = torch.ops.rlpipe.taps_gradient(x, background, grad, *ctx.sizes)
        return None, None, taps, grad.flatten(1).sum(0).view(-1, grad.shape[-1]).sum(0), None  # long rows add faster


def _convolve(x: Tensor, background: Tensor, taps: Tensor, bias: Tensor, stride: int) -> Tensor:  # taps [k, k, C, F]
    (size, *shape), kernel, filters = x.shape, len(taps), len(bias)
    starts, outputs, weights = _products(tuple(shape), kernel, stride, filters)
    sides = [(side - kernel) // stride + 1 for side in shape[:2]]
    result = np.empty((size, math.prod(sides) * filters), np.float32)
    result[:] = np.tile(bias.numpy(force=True), math.prod(sides))
    _scatter(_rows(x, size), _rows(background, 1)[0], starts, result, outputs, _rows(taps, 1), weights)
    return torch.from_numpy(result.reshape(size, *sides, filters))


def _taps_gradient(x: Tensor, background: Tensor, grad: Tensor, kernel: int, stride: int) -> Tensor:
    (size, *shape), filters = x.shape, grad.shape[-1]
    starts, outputs, weights = _products(tuple(shape), kernel, stride, filters)
    result = np.zeros((1, kernel * kernel * shape[2] * filters), np.float32)
    _scatter(_rows(x, size), _rows(background, 1)[0], starts, result, weights, _rows(grad, size), outputs)
    return torch.from_numpy(result.reshape(kernel, kernel, shape[2], filters))


def _rows(x: Tensor, count: int) -> np.ndarray:
    return np.ascontiguousarray(x.numpy(force=True)).reshape(count, -1)


@functools.cache
def _products(shape: tuple[int, ...], kernel: int, stride: int, filters: int) -> tuple[np.ndarray, ...]:
    """Entry i of an image takes part in the products from `starts[i]` on: each joins LANES outputs and weights."""
    places = np.arange(math.prod(shape)).reshape(shape)
    windows = np.lib.stride_tricks.sliding_window_view(places, (kernel, kernel), (0, 1))[::stride, ::stride]
    patches = np.moveaxis(windows, 2, -1).reshape(-1, kernel * kernel * shape[2])  # [H' W', k k C]
    order, lanes = patches.argsort(None, kind="stable"), np.arange(0, filters, LANES)
    starts = np.searchsorted(patches.ravel()[order], np.arange(places.size + 1)) * len(lanes)
    outputs, weights = ((index[:, None] * filters + lanes).ravel() for index in np.divmod(order, patches.shape[1]))
    return tuple(table.astype(np.uint32) for table in (starts, outputs, weights))


@njit(cache=True, nogil=True)
def _scatter(
    x: np.ndarray,
    background: np.ndarray,
    starts: np.ndarray,
    targets: np.ndarray,
    into: np.ndarray,
    sources: np.ndarray,
    out_of: np.ndarray,
) -> None:  # x [N, P]; targets and sources have a row for each image, or one for all
    for n in range(len(x)):
        image, target, source = x[n], targets[n % len(targets)], sources[n % len(sources)]
        for block in range(0, len(image), BITS):
            back = max(0, block + BITS - len(image))  # the last block is read from where it fits
            bits = differing(image, background, block - back) >> np.uint64(back)
            while bits:
                i = np.uint64(block) + trailing_zeros(bits)
                bits &= bits - np.uint64(1)
                value = np.float32(image[i]) - background[i]
                for product in range(starts[i], starts[i + np.uint64(1)]):
                    add_scaled(target, np.int64(into[product]), source, np.int64(out_of[product]), value)


def _halve(x: Tensor) -> Tensor:
    size, height, width, channels = x.shape
    result = np.empty((size, height // 2, width // 2, channels), np.uint8)
    if channels == 4 and x.is_contiguous():
        _halve_words(x.numpy().view(np.uint32).reshape(-1, width), result.view(np.uint32).reshape(-1, width // 2))
    else:
        _halve_planes(np.ascontiguousarray(x.numpy().transpose(0, 3, 1, 2)), result)
    return torch.from_numpy(result)


@njit(cache=True, nogil=True)
def _halve_planes(x: np.ndarray, result: np.ndarray) -> None:  # [N, C, H, W], as a runner holds its frames
    for n, channel, row in np.ndindex(len(x), x.shape[1], result.shape[1]):
        upper, lower, out = x[n, channel, 2 * row], x[n, channel, 2 * row + 1], result[n, row, :, channel]
        for i in range(len(out)):
            out[i] = (
                ((upper[2 * i] + upper[2 * i + 1] + 1) >> 1) + ((lower[2 * i] + lower[2 * i + 1] + 1) >> 1) + 1
            ) >> 1


@njit(cache=True, nogil=True)
def _halve_words(x: np.ndarray, result: np.ndarray) -> None:  # [N H, W], with a pixel's four bytes as one word
    for row in range(len(result)):
        upper, lower, out = x[2 * row], x[2 * row + 1], result[row]
        for i in range(len(out)):
            out[i] = _means(_means(upper[2 * i], upper[2 * i + 1]), _means(lower[2 * i], lower[2 * i + 1]))


@njit(cache=True, nogil=True, inline="always")
def _means(a: np.uint32, b: np.uint32) -> np.uint32:
    """Of each byte, rounded up."""
    return np.uint32((a | b) - (((a ^ b) & 0xFEFEFEFE) >> 1))


_library = torch.library.Library("rlpipe", "DEF")
for _schema, _kernel in {
    "convolve(Tensor x, Tensor background, Tensor taps, Tensor bias, int stride) -> Tensor": _convolve,
    "taps_gradient(Tensor x, Tensor background, Tensor grad, int kernel, int stride) -> Tensor": _taps_gradient,
    "halve(Tensor x) -> Tensor": _halve,
}.items():
    _library.impl(_library.define(_schema), _kernel, "CPU")
