"""The dense and the sparse kernel of the matrix product. Each keeps a tile of the result in registers.

Both read the left matrix one entry at a time, at the sum of a row's and a column's offset. So that matrix may be
transposed, or be the patches of an image, without a copy. They read the right matrix as vectors, from panels: groups of
its columns that are as wide as a tile. The shared dimension is processed in ranges that we call slabs.

The sparse kernel skips the zeros of the left matrix, which after a ReLU are half of it or more.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from rlpipe.engine.native.compiler import vectors
from rlpipe.engine.native.language import (
    FLOAT,
    INTEGER,
    TRUTH,
    Value,
    Variable,
    assign,
    call,
    constant,
    loop,
    repeat,
    reserve,
    select,
    spans,
    when,
)
from rlpipe.engine.native.maths import at_least, at_most, multiply_add
from rlpipe.engine.native.memory import Pointer

SPARSE_SLAB = 64  # columns of the left matrix, one for each bit of a mask


def activated(x: Value, bias: Value | None, floor: Value | None, gate: Value | None) -> Value:
    x = x if bias is None else x + bias
    x = x if floor is None else at_least(x, floor)
    return x if gate is None else select(gate <= 0, 0, x)


def nonzero_bits(place_of: Callable[[Value], Pointer], start: Value, stop: Value) -> Value:
    """Return a mask whose bit i is set if the float at `place_of(start + i)` is not zero.

    It loads whole vectors, so the floats of each vector must be contiguous.
    """
    bits = Variable(0)
    for i, lanes in spans(start, stop, [vectors().lanes, 1]):
        found = assign(f"bitcast {place_of(i).wide(lanes).load().differs(0)} to i{lanes}", f"i{lanes}")
        bits.value |= assign(f"zext {found} to i64", INTEGER) << (i - start)
    return bits.value


def each_bit(mask: Value) -> Iterator[Value]:
    """Loop over the positions of the bits that are set in `mask`."""
    bits = Variable(mask)
    with repeat(lambda: bits.value.differs(0)):
        yield call("llvm.cttz.i64", INTEGER, bits.value, constant(True, TRUTH))
        bits.value &= bits.value - 1


@dataclass(frozen=True)
class _Part:
    """A block of rows of the left matrix, a slab of its columns, and the panel that they are multiplied with."""

    entries: Pointer
    rows: Pointer  # the offsets of the left matrix's rows
    columns: Pointer
    first_row: Value
    row_end: Value
    k: Value
    k_end: Value
    panel: Pointer
    panel_step: Value  # from one of the panel's rows to the next
    first_column: Value
    column_count: Value
    result: Pointer
    result_rows: Pointer
    bias: Pointer | None
    floor: Value | None
    gate: Pointer | None
    adds: bool

    def stages(self) -> Iterator[bool]:
        """Emit the caller's loop body for both cases: the first slab (True) stores, and later slabs (False) add."""
        for is_first in [False] if self.adds else [True, False]:
            with when(self.k.equals(0) if is_first else self.k >= (0 if self.adds else 1)):
                yield is_first

    def store(self, sums: Sequence[Value], row: Value, is_first: bool, column: Value | int = 0) -> None:
        at = self.result_rows[row]
        for index, x in enumerate(sums):
            own = self.first_column + column + index * x.lanes
            place = self.result.wide(x.lanes) + (at + own)
            bias = self.bias.wide(x.lanes)[own] if self.bias and is_first else None
            gate = self.gate.wide(x.lanes)[at + own] if self.gate else None
            place.store(activated(x if is_first else x + place.load(), bias, self.floor, gate))


def multiply_panels(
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
    packed_axis: int | None,
    adds: bool,
    rectifies: bool,
) -> None:
    """Multiply the items from `start` to `stop`, where an item is one block of rows with one panel.

    If `packed_axis` names the left matrix's contiguous axis, the sparse kernel is used, and otherwise the dense one.
    """
    (panels, panel_stride, panel_step), (row_count, block, depth, slab, panel_count, column_count) = right, sizes
    for index in loop(start // panel_count, (stop + panel_count - 1) // panel_count):
        rows, before = (index * block, at_most((index + 1) * block, row_count)), index * panel_count
        for k in loop(0, depth, slab):
            k_end = at_most(k + slab, depth)
            floor = select(k_end.equals(depth), constant(0, FLOAT), -math.inf) if rectifies else None
            for panel in loop(at_least(start - before, 0), at_most(stop - before, panel_count)):
                own, first = panels + panel * panel_stride, panel * (registers * vectors().lanes)
                part = _Part(
                    *left, *rows, k, k_end, own, panel_step, first, column_count, *out, bias, floor, gate, adds
                )
                if packed_axis is None:
                    _dense(part, height, registers, is_narrow)
                else:
                    _sparse(part, registers, packed_axis)


def _zeros(registers: int) -> list[Variable]:
    return [Variable(constant(0, FLOAT).spread(vectors().lanes)) for _ in range(registers)]


def _dense(part: _Part, height: int, registers: int, is_narrow: bool) -> None:
    """Emit the dense kernel. `is_narrow` says that the panel has fewer columns than a vector has lanes."""
    lanes = vectors().lanes
    spilled = Pointer(reserve(FLOAT, height * lanes), torch.float32)
    for first in loop(part.first_row, part.row_end, height):
        numbers = [at_most(first + i, part.row_end - 1) for i in range(height)]  # the last tile repeats its last row
        for number in numbers:
            _prefetch(part.result + (part.result_rows[number] + part.first_column))
        rows, tile = [part.entries + part.rows[number] for number in numbers], [_zeros(registers) for _ in numbers]
        for k in loop(part.k, part.k_end):
            column, line = part.columns[k], part.panel.wide(lanes) + k * part.panel_step
            factors = [line[j * lanes] for j in range(registers)]
            for row, sums in zip(rows, tile, strict=True):
                entry = row[column].spread(lanes)
                for factor, total in zip(factors, sums, strict=True):
                    total.value = multiply_add(entry, factor, total.value)
        for is_first in part.stages():
            for i, sums in enumerate(tile):
                if is_narrow:
                    spilled.wide(lanes)[i * lanes] = sums[0].value
                else:
                    with when(first + i < part.row_end):
                        part.store([total.value for total in sums], first + i, is_first)
            for row in loop(0, at_most(part.row_end - first, height)) if is_narrow else ():
                for column in loop(0, part.column_count):
                    part.store([spilled[row * lanes + column]], first + row, is_first, column)


def _sparse(part: _Part, registers: int, packed_axis: int) -> None:
    """Emit the sparse kernel, whose tiles are one row high.

    Bit i of a row's mask is set if the row's entry in column i of the slab may be nonzero.
    """
    lanes = vectors().lanes
    masks = Pointer(reserve(INTEGER, lanes), torch.int64)
    columns, panel = part.columns + part.k, part.panel.wide(lanes) + part.k * part.panel_step
    for first in loop(part.first_row, part.row_end, lanes):
        count = at_most(part.row_end - first, lanes)
        (_mask_by_rows if packed_axis else _mask_by_columns)(part, masks, first, count)
        for i in loop(0, count):
            row, sums = part.entries + part.rows[first + i], _zeros(registers)
            for k in each_bit(masks[i]):
                entry, line = row[columns[k]].spread(lanes), panel + k * part.panel_step
                for j, total in enumerate(sums):
                    total.value = multiply_add(entry, line[j * lanes], total.value)
            for is_first in part.stages():
                part.store([total.value for total in sums], first + i, is_first)


def _mask_by_rows(part: _Part, masks: Pointer, first: Value, count: Value) -> None:
    """Write the masks of `count` rows, for a left matrix whose rows are contiguous in memory."""
    for i in loop(0, count):
        row = part.entries + part.rows[first + i]
        masks[i] = nonzero_bits(lambda k, row=row: row + part.columns[k], part.k, part.k_end)  # type: ignore[misc]


def _mask_by_columns(part: _Part, masks: Pointer, first: Value, count: Value) -> None:
    """Write the masks for a left matrix whose columns are contiguous. A last, shorter group of rows skips nothing."""
    lanes = vectors().lanes
    masks.wide(lanes).store((constant(2, INTEGER) << (part.k_end - part.k - 1)) - 1)
    with when(count.equals(lanes)):
        rows, total = part.entries.wide(lanes) + part.rows[first], Variable(constant(0, INTEGER).spread(lanes))
        for k in loop(part.k, part.k_end, 32):  # an int32 is as wide as a float, so both vectors have the same size
            bits, end = Variable(constant(0, "i32").spread(lanes)), at_most(k + 32, part.k_end)
            for back in loop(k, end):
                is_used = rows[part.columns[end - 1 - (back - k)]].differs(0)
                bits.value = bits.value + bits.value + is_used.to("i32")
            total.value |= bits.value.to(INTEGER, signed=False) << (k - part.k)
        masks.wide(lanes).store(total.value)


def _prefetch(pointer: Pointer) -> None:
    call("llvm.prefetch.p0", "void", pointer.address, *(constant(flag, "i32") for flag in (0, 3, 1)))
