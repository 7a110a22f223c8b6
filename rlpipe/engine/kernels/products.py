"""Plans the matrix products of dense layers and convolutions, by choosing their kernels, tiles and layouts."""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from rlpipe.engine.kernels.pointwise import apply, copy
from rlpipe.engine.kernels.reductions import reduce
from rlpipe.engine.kernels.tiles import SPARSE_SLAB, activated, multiply_panels
from rlpipe.engine.native.compiler import vectors
from rlpipe.engine.plan import NO_ACTIVATION, Activation, Plan, Step
from rlpipe.engine.views import Buffer, View

_BLOCK = 96  # rows of the left matrix that stay in the L2 cache while they are multiplied with each panel
_PANEL = 4096  # entries of a panel that are used at a time, which fill half of the L1 cache
_NEAR = 64  # the right matrix is not copied into panels if its rows are at most this many entries apart
_DENSEST = 0.7  # the share of entries that are not zero, above which skipping the zeros does not pay


class _Axis(NamedTuple):
    offsets: View
    is_packed: bool  # whether each aligned group of `lanes` entries is contiguous, and so can be loaded as a vector


@dataclass(frozen=True)
class Matrix:
    """Its entry (i, j) lies at the sum of the offsets of row i and column j, from the start of `view`."""

    view: View
    rows: _Axis
    columns: _Axis
    density: float

    @classmethod
    def of(cls, view: View, row_axes: int = 1, density: float = 1) -> "Matrix":
        """The view's first axes number the rows, and its other axes the columns."""
        rows, columns = (
            _axis(view.shape[part], view.strides[part], vectors().lanes)
            for part in (slice(row_axes), slice(row_axes, None))
        )
        return cls(view, rows, columns, density)

    def transposed(self) -> "Matrix":
        return Matrix(self.view, self.columns, self.rows, self.density)


@functools.lru_cache(256)
def _axis(shape: tuple[int, ...], strides: tuple[int, ...], lanes: int) -> _Axis:
    offsets = View(Buffer(0), torch.float32, 0, shape, strides).offsets()
    whole = offsets[: len(offsets) // lanes * lanes].reshape(-1, lanes)
    return _Axis(View.holding(torch.from_numpy(offsets)), bool(whole.size and (np.diff(whole) == 1).all()))


class _Strip(NamedTuple):
    """A range of the result's columns, and the size of the tile with which they are computed."""

    first: int
    columns: int
    height: int
    registers: int
    packed_axis: int | None  # the left matrix's contiguous axis for the sparse kernel, or None for the dense one
    cycles: float


def matrix_product(
    plan: Plan, out: View, left: View, right: View, bias: View | None = None, activation: Activation = NO_ACTIVATION
) -> None:
    """`out = activation(left @ right + bias)`, for a contiguous `out` [M, N] and a contiguous `bias` [N].

    It computes the transposed product where that is faster: if the right matrix is the sparse one, or if there are so
    few rows that rearranging the weights into panels would take longer than multiplying them. A result with very few
    columns, such as a head's, would leave most of a tile empty, so each of its entries is computed as a dot product
    instead.
    """
    usual = Matrix.of(left, density=plan.density_of(left)), right
    swapped = Matrix.of(right.permute(1, 0), density=plan.density_of(right)), left.permute(1, 0)
    (depth, columns), lanes = right.shape, vectors().lanes
    if 2 * columns <= lanes and 4 * lanes <= depth <= _PANEL and left.strides[1] == right.strides[0] == 1:
        factors = [left.unsqueeze(1).expand((*out.shape, depth)), right.permute(1, 0).unsqueeze(0)]
        reduce(plan, out.unsqueeze(2), factors, term=operator.mul)
    elif _cycles(plan, *usual) <= _cycles(plan, *swapped) + 0.6 * out.size + 200:
        return multiply(plan, Matrix.of(out), *usual, bias, activation)
    else:
        transposed = View.new(out.shape[::-1])
        multiply(plan, Matrix.of(transposed), *swapped)
        copy(plan, out, transposed.permute(1, 0))
    if bias or activation != NO_ACTIVATION:
        apply(plan, activated, out, out, bias, 0.0 if activation.rectifies else None, activation.gate)


def multiply(
    plan: Plan,
    out: Matrix,
    left: Matrix,
    right: View,
    bias: View | None = None,
    activation: Activation = NO_ACTIVATION,
    overlap: int = 0,
) -> None:
    """`out = activation(left @ right + bias)`. Each row of `out` must be contiguous.

    If `overlap` is not 0, the product is added to `out`. The rows of `out` then come in groups of `overlap` rows that
    may share memory, so each group is handled by a single thread.
    """
    rows, depth = left.rows.offsets.size, right.shape[0]
    block = overlap * math.ceil(_BLOCK / overlap) if overlap else _BLOCK
    for strip in _strips(left, right.shape[1]):
        width = strip.registers * vectors().lanes
        panels = _panels(plan, right.narrow(1, strip.first, strip.columns), width, rows)  # [P, K, width]
        place, own_bias, gate = (v and v.laid_out((), (), strip.first) for v in (out.view, bias, activation.gate))
        slab = math.ceil(depth / math.ceil(depth * width / _PANEL)) if strip.packed_axis is None else SPARSE_SLAB
        arguments = (
            (place, out.rows.offsets),
            (left.view, left.rows.offsets, left.columns.offsets),
            (panels, *panels.strides[:2]),
            own_bias,
            gate,
            (rows, block, depth, slab, panels.shape[0], strip.columns),
        )
        options = {"height": strip.height, "registers": strip.registers, "packed_axis": strip.packed_axis}
        options |= {"is_narrow": strip.columns < width, "adds": bool(overlap), "rectifies": activation.rectifies}
        items, grain = math.ceil(rows / block) * panels.shape[0], panels.shape[0] if overlap else 1
        plan.add(Step(multiply_panels, arguments, tuple(options.items()), (out.view,), items, strip.cycles, grain))


def _strips(left: Matrix, columns: int) -> Iterator[_Strip]:
    """Cover the columns with ever narrower tiles. The cost estimates assume two vector multiplications per cycle."""
    rows, depth, lanes, first = left.rows.offsets.size, left.columns.offsets.size, vectors().lanes, 0
    packed_axis = 1 if left.columns.is_packed else 0 if left.rows.is_packed else None
    tiles = [(1, 8), (1, 4)] if packed_axis is not None and left.density <= _DENSEST and depth >= 32 else []
    tiles += [(6, 4), (8, 2), (8, 1)] if vectors().registers == 32 else [(6, 2), (8, 1)]
    for height, registers in tiles:
        if panels := (columns - first) // (registers * lanes):
            if height == 1:
                each = depth * (left.density * 4.5 + 0.7)
            else:
                each = registers * (depth * (0.55 if registers > 1 else 0.7) + 3)
            cycles, count = panels * math.ceil(rows / height) * height * each, panels * registers * lanes
            yield _Strip(first, count, height, registers, packed_axis if height == 1 else None, cycles)
            first += count
    if first < columns:
        yield _Strip(first, columns - first, 8, 1, None, math.ceil(rows / 8) * 8 * (depth * 0.7 + 3 * lanes))


def _cycles(plan: Plan, left: Matrix, right: View) -> float:
    """Estimate the cycles of `multiply`. Calls that share `right`, as an RNN's steps do, share its packing cost."""
    is_packed = not _is_read_in_place(right, left.rows.offsets.size)
    packing = is_packed * (0.3 if right.strides[1] == 1 else 0.6) * right.size / max(1, plan.readers[right])
    return packing + sum(strip.cycles for strip in _strips(left, right.shape[1]))


def _is_read_in_place(right: View, rows: int) -> bool:
    return right.strides[1] == 1 and (right.strides[0] <= _NEAR or rows <= 8)


def _panels(plan: Plan, right: View, width: int, rows: int) -> View:  # [K, N] -> [P, K, width]
    (depth, columns), (down, along) = right.shape, right.strides
    source = right.laid_out((max(1, columns // width), depth, min(width, columns)), (width * along, down, along))
    if columns >= width and _is_read_in_place(right, rows):
        return source
    known = plan.derived_from(right)
    if (right, width) not in known:
        known[right, width] = packed = View.new((source.shape[0], depth, width))
        if columns < width:
            copy(plan, packed, 0.0)
        copy(plan, packed.narrow(2, 0, source.shape[2]), source)
    return known[right, width]
