"""Convolutions of images that are mostly zeros, at a cost that grows with the number of nonzero entries.

Such images are grids whose cells are mostly empty, and pictures whose background was subtracted. Each nonzero entry is
multiplied by its weights, and added to every output that it affects. Images are [N, H, W, C] here, and all views are
contiguous.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from rlpipe.engine.kernels.tiles import each_bit, nonzero_bits
from rlpipe.engine.native.compiler import vectors
from rlpipe.engine.native.language import Value, loop, spans
from rlpipe.engine.native.maths import at_least, at_most, multiply_add
from rlpipe.engine.native.memory import Pointer
from rlpipe.engine.plan import Plan, Step
from rlpipe.engine.views import View

_DENSEST = 0.15  # the largest share of nonzero entries for which these kernels are used
_MOST_CHANNELS = 15  # an input with more is probably a hidden layer, which may become much denser during training
_MOST_FILTERS = 64  # the loop over them is unrolled

Geometry = tuple[tuple[int, ...], ...]  # the kernel's size, the stride and the padding, each for height and width


def is_worthwhile(plan: Plan, image: View, filters: int) -> bool:
    return plan.density_of(image) <= _DENSEST and image.shape[-1] <= _MOST_CHANNELS and filters <= _MOST_FILTERS


def convolve(
    plan: Plan, out: View, image: View, weights: View, bias: View | None, geometry: Geometry, rectifies: bool
) -> None:  # `weights` are [k k C, F]
    options = ("filters", out.shape[-1]), ("rectifies", rectifies)
    arguments = out, weights, bias, _sizes(out, image), (image, *_tables(image.shape[1:], geometry))
    plan.add(Step(_convolve, arguments, options, (out,), image.shape[0], cycles=0.3 * (out.size + image.size)))


def add_filter_gradient(plan: Plan, out: View, grad: View, image: View, geometry: Geometry) -> None:  # [k k C, F]
    arguments = out, grad, _sizes(grad, image), (image, *_tables(image.shape[1:], geometry))
    plan.add(Step(_filter_gradient, arguments, (("filters", out.shape[-1]),), (out,), image.shape[0], cycles=0))


def _sizes(features: View, image: View) -> tuple[int, int]:
    return math.prod(features.shape[1:]), math.prod(image.shape[1:])


@functools.lru_cache(16)
def _tables(shape: tuple[int, ...], geometry: Geometry) -> tuple[View, ...]:
    """Return the tables `starts` and `pairs`, which list the outputs that each entry of an image affects.

    For entry i, `pairs[starts[i] : starts[i + 1]]` holds each output position, and the row of the weights to use there.
    """
    kernel, stride, padding = geometry
    margins = [(padding[0],) * 2, (padding[1],) * 2, (0, 0)]
    entries = np.pad(np.arange(math.prod(shape)).reshape(shape), margins, constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(entries, kernel, (0, 1))[:: stride[0], :: stride[1]]
    patches = np.moveaxis(windows, 2, -1).reshape(-1, math.prod(kernel) * shape[2])  # [H' W', k k C]
    order = patches.argsort(None, kind="stable")
    starts = np.searchsorted(patches.ravel()[order], np.arange(math.prod(shape) + 1))
    tables = starts, np.stack(np.divmod(order, patches.shape[1]), 1)
    return tuple(View.holding(torch.from_numpy(table.astype(np.int32))) for table in tables)


def _products(number: Value, size: Value, source: Sequence[Pointer]) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over one image's nonzero products. Yields the entry's value, the output position and the weights' row."""
    images, starts, pairs = source
    image = images + number * size
    for first in loop(0, size, 64):
        for bit in each_bit(nonzero_bits(lambda i: image + i, first, at_most(first + 64, size))):
            entry = image[first + bit]
            for product in loop(starts[first + bit], starts[first + bit + 1]):
                yield entry, pairs[2 * product], pairs[2 * product + 1]


def _pieces(count: int) -> list[tuple[int, int]]:
    """The starts and widths of the vectors that cover `count` entries."""
    whole = count // vectors().lanes * vectors().lanes
    return [(i, vectors().lanes) for i in range(0, whole, vectors().lanes)] + [(i, 1) for i in range(whole, count)]


def _add_scaled(target: Pointer, source: Pointer, factor: Value, count: int) -> None:
    for i, lanes in _pieces(count):
        target.wide(lanes)[i] = multiply_add(factor, source.wide(lanes)[i], target.wide(lanes)[i])


def _convolve(
    start: Value,
    stop: Value,
    out: Pointer,
    weights: Pointer,
    bias: Pointer | None,
    sizes: tuple[Value, Value],
    source: Sequence[Pointer],
    *,
    filters: int,
    rectifies: bool,
) -> None:
    for number in loop(start, stop):
        features = out + number * sizes[0]
        for place in loop(0, sizes[0], filters):
            for i, lanes in _pieces(filters):
                features.wide(lanes)[place + i] = bias.wide(lanes)[i] if bias else 0
        for entry, place, row in _products(number, sizes[1], source):
            _add_scaled(features + place * filters, weights + row * filters, entry, filters)
        for place, lanes in spans(0, sizes[0], [vectors().lanes, 1]) if rectifies else ():
            features.wide(lanes)[place] = at_least(features.wide(lanes)[place], 0)


def _filter_gradient(
    start: Value,
    stop: Value,
    out: Pointer,
    grad: Pointer,
    sizes: tuple[Value, Value],
    source: Sequence[Pointer],
    *,
    filters: int,
) -> None:
    for number in loop(start, stop):
        for entry, place, row in _products(number, sizes[1], source):
            _add_scaled(out + row * filters, grad + (number * sizes[0] + place * filters), entry, filters)
