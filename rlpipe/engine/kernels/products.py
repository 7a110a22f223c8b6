"""The matrix product, which dense layers and convolutions share, forward and backward.

The kernel keeps a tile of the result in registers. It reads the left matrix one entry at a time, at the sum of a row's
and a column's offset, so that matrix may be transposed, or be the patches of an image, without a copy. It reads the
right matrix as vectors, from panels that are as wide as a tile.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rlpipe.engine.kernels.pointwise import apply, copy
from rlpipe.engine.native.compiler import vectors
from rlpipe.engine.native.language import FLOAT, Value, Variable, call, constant, loop, reserve, select, when
from rlpipe.engine.native.maths import at_least, at_most, multiply_add
from rlpipe.engine.native.memory import Pointer
from rlpipe.engine.plan import NO_ACTIVATION, Activation, Plan, Step
from rlpipe.engine.views import View

BLOCK = 96  # rows, whose part of the left matrix stays in the second cache while the panels pass by
_PANEL = 4096  # entries of a panel that are used at a time, which fill half of the first cache
_NEAR = 64  # rows of the right matrix that are at most so many entries apart are read where they are


@dataclass(frozen=True)
class Matrix:
    """Its entry (i, j) lies `rows[i] + columns[j]` entries after the start of `view`."""

    view: View
    rows: View
    columns: View

    @classmethod
    def of(cls, view: View, row_axes: int = 1) -> "Matrix":
        """The view's first axes number the rows, and its other axes the columns."""
        parts = slice(row_axes), slice(row_axes, None)
        return cls(view, *(_offsets(view.shape[part], view.strides[part]) for part in parts))

    def transposed(self) -> "Matrix":
        return Matrix(self.view, self.columns, self.rows)


@functools.lru_cache(256)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
    offsets = np.zeros(1, np.int64)
    for length, stride in zip(shape, strides, strict=True):
        offsets = (offsets[:, None] + np.arange(length) * stride).ravel()
    return View.holding(torch.from_numpy(offsets))


def matrix_product(
    plan: Plan, out: View, left: View, right: View, bias: View | None = None, activation: Activation = NO_ACTIVATION
) -> None:
    """`out = activation(left @ right + bias)`, for a contiguous `out` [M, N] and a contiguous `bias` [N].

    With few rows, such as a runner's, rearranging the weights into panels would take longer than the product. Then
    the transposed product is computed, which reads the weights as they are.
    """
    (rows, depth), columns = left.shape, right.shape[1]
    usual = _cycles(rows, depth, columns) + _packing_cycles(plan, right, rows)
    swapped = _cycles(columns, depth, rows) + _packing_cycles(plan, left.permute(1, 0), columns) + out.size + 200
    if usual <= swapped:
        return multiply(plan, Matrix.of(out), Matrix.of(left), right, bias, activation)
    transposed = View.new((columns, rows))
    multiply(plan, Matrix.of(transposed), Matrix.of(right.permute(1, 0)), left.permute(1, 0))
    copy(plan, out, transposed.permute(1, 0))
    if bias or activation != NO_ACTIVATION:
        apply(plan, _activated, out, out, bias, 0.0 if activation.rectifies else None, activation.gate)


def _activated(x: Value, bias: Value | None, floor: Value | None, gate: Value | None) -> Value:
    x = x if bias is None else x + bias
    x = x if floor is None else at_least(x, floor)
    return x if gate is None else select(gate <= 0, 0, x)


def multiply(
    plan: Plan,
    out: Matrix,
    left: Matrix,
    right: View,
    bias: View | None = None,
    activation: Activation = NO_ACTIVATION,
    overlap: int = 0,
) -> None:
    """`out = activation(left @ right + bias)`. The entries of a row of `out` are neighbours in memory.

    With an `overlap`, the product is added to `out`, and each group of so many rows may share entries.
    """
    rows, (depth, columns) = left.rows.size, right.shape
    block = overlap * math.ceil(BLOCK / overlap) if overlap else BLOCK
    for first, count, height, registers in _tiles(columns):
        width = registers * vectors().lanes
        panels = _panels(plan, right.narrow(1, first, count), width, rows)  # [P, K, width]
        place, own_bias, gate = (
            view and view.laid_out((), (), first) for view in (out.view, bias, activation.gate)
        )  # fmt: skip
        slab = math.ceil(depth / math.ceil(depth * width / _PANEL))
        sizes = (rows, block, depth, slab, panels.shape[0], count)
        arguments = (place, out.rows), (left.view, left.rows, left.columns), (panels, *panels.strides[:2])
        options = {"height": height, "registers": registers, "is_narrow": count < width}
        options |= {"adds": bool(overlap), "rectifies": activation.rectifies}
        plan.add(
            Step(
                _multiply,
                (*arguments, own_bias, gate, sizes),
                tuple(options.items()),
                (out.view,),
                count=math.ceil(rows / block) * panels.shape[0],
                cycles=_cycles(rows, depth, count),
                grain=panels.shape[0] if overlap else 1,
            )
        )


def _tiles(columns: int) -> Iterator[tuple[int, int, int, int]]:
    """Cover the columns with ever narrower tiles: the first column, their number, a tile's rows and its registers."""
    lanes, first = vectors().lanes, 0
    for height, registers in [(6, 4), (8, 2), (8, 1)] if vectors().registers == 32 else [(6, 2), (8, 1)]:
        if count := (columns - first) // (registers * lanes) * registers * lanes:
            yield first, count, height, registers
            first += count
    if first < columns:
        yield first, columns - first, 8, 1


def _cycles(rows: int, depth: int, columns: int) -> float:
    """A CPU does two multiplications of vectors in a cycle, if a tile is at least two vectors wide."""
    lanes = vectors().lanes
    return sum(
        math.ceil(rows / height) * height * math.ceil(count / lanes) * (depth * (0.5 if registers > 1 else 0.7) + 3)
        for _, count, height, registers in _tiles(columns)
    )


def _is_read_in_place(right: View, rows: int) -> bool:
    return right.strides[1] == 1 and (right.strides[0] <= _NEAR or rows <= 8)


def _packing_cycles(plan: Plan, right: View, rows: int) -> float:
    """The steps of a recurrent core share the cost of packing its weights."""
    return 0 if _is_read_in_place(right, rows) else 0.6 * right.size / max(1, plan.readers[right])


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


def _multiply(
    start: Value,
    stop: Value,
    out: tuple[Pointer, Pointer],
    left: tuple[Pointer, Pointer, Pointer],
    right: tuple[Pointer, Value, Value],
    bias: Pointer | None,
    gate: Pointer | None,
    sizes: tuple[Value, ...],
    *,
    height: int,
    registers: int,
    is_narrow: bool,
    adds: bool,
    rectifies: bool,
) -> None:
    """Its items are the pairs of a block of rows and a panel."""
    (result, result_rows), (entries, rows, columns), (panels, panel_stride, depth_stride) = out, left, right
    row_count, block, depth, slab, panel_count, column_count = sizes
    lanes = vectors().lanes
    spilled = Pointer(reserve(FLOAT, height * lanes), torch.float32)

    for index in loop(start // panel_count, (stop + panel_count - 1) // panel_count):
        row_end, before = at_most((index + 1) * block, row_count), index * panel_count
        for k in loop(0, depth, slab):
            k_end = at_most(k + slab, depth)
            floor = select(k_end.equals(depth), constant(0, FLOAT), -math.inf) if rectifies else None

            def finish(x: Value, at: Value, column: Value, is_first: bool) -> None:
                place = result.wide(x.lanes) + (at + column)
                x = x if is_first else x + place.load()
                own_bias = bias.wide(x.lanes)[column] if bias and is_first else None
                place.store(_activated(x, own_bias, floor, gate and gate.wide(x.lanes)[at + column]))  # noqa: B023

            for panel in loop(at_least(start - before, 0), at_most(stop - before, panel_count)):
                first_column = panel * (registers * lanes)
                for row in loop(index * block, row_end, height):
                    # The last tile reads its last row several times, and stores it once.
                    numbers = [at_most(row + i, row_end - 1) for i in range(height)]
                    for number in numbers:
                        _prefetch(result + (result_rows[number] + first_column))
                    starts = [entries + rows[number] for number in numbers]
                    tile = _tile(starts, columns, panels + panel * panel_stride, depth_stride, (k, k_end), registers)
                    for is_first, condition in _stages(k, adds):
                        with when(condition):
                            if is_narrow:
                                for i, (sums,) in enumerate(tile):
                                    spilled.wide(lanes)[i * lanes] = sums
                                for i in loop(0, at_most(row_end - row, height)):
                                    for j in loop(0, column_count):
                                        finish(spilled[i * lanes + j], result_rows[row + i], j, is_first)
                                continue
                            for i, line in enumerate(tile):
                                with when(row + i < row_end):
                                    at = result_rows[row + i]
                                    for j, sums in enumerate(line):
                                        finish(sums, at, first_column + j * lanes, is_first)


def _stages(k: Value, adds: bool) -> list[tuple[bool, Value]]:
    """Whether a slab is the first to write its entries, and when that is so."""
    return [(False, k >= 0)] if adds else [(True, k.equals(0)), (False, k > 0)]


def _tile(
    rows: Sequence[Pointer], columns: Pointer, panel: Pointer, stride: Value, ends: tuple[Any, Any], registers: int
) -> list[list[Value]]:
    lanes = vectors().lanes
    sums = [[Variable(constant(0, FLOAT).spread(lanes)) for _ in range(registers)] for _ in rows]
    for k in loop(*ends):
        column, line = columns[k], panel.wide(lanes) + k * stride
        factors = [line[j * lanes] for j in range(registers)]
        for row, own in zip(rows, sums, strict=True):
            entry = row[column].spread(lanes)
            for factor, total in zip(factors, own, strict=True):
                total.value = multiply_add(entry, factor, total.value)
    return [[total.value for total in own] for own in sums]


def _prefetch(pointer: Pointer) -> None:
    call("llvm.prefetch.p0", "void", pointer.address, *(constant(flag, "i32") for flag in (0, 3, 1)))
