"""Elementwise kernels, and copies between layouts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from rlpipe.engine.kernels.grid import over
from rlpipe.engine.native.compiler import Options
from rlpipe.engine.native.language import Value, alike
from rlpipe.engine.native.memory import STORED, Complex, Pointer, computed_kind
from rlpipe.engine.plan import Plan, Step, Unsupported
from rlpipe.engine.views import View, merged_axes, views_in

_OPERAND = object()  # stands for an argument that the kernel reads when it runs
_LARGE = 1 << 17  # entries; a pass over a tensor this large is limited by memory bandwidth
_BLOCK = 4  # the side of the square blocks that are transposed in registers


def apply(plan: Plan, formula: Callable[..., Any], out: View, *arguments: Any, dtype: Any = None) -> None:
    """`out = formula(*arguments)` for each entry, computed in `dtype`, which is that of `out` unless given.

    The formula gets a `Value` for each view or number, and any other argument unchanged. It must be defined once, at
    module level, because the function object is part of the key under which compiled kernels are cached.
    """
    dtype = dtype or out.dtype
    is_mixed = any(view.dtype.is_complex for view in views_in(arguments)) > dtype.is_complex
    is_mixed |= out.dtype.is_complex != dtype.is_complex
    if dtype not in STORED or is_mixed or out.is_conjugate:
        raise Unsupported
    given = [scalar(each, dtype) if isinstance(each, int | float) else each for each in arguments]
    pattern = tuple(_OPERAND if isinstance(each, View) else each for each in given)
    operands = [each for each in given if isinstance(each, View)]
    conjugates = tuple(view.is_conjugate for view in operands)
    over(plan, _apply, [out], operands, formula=formula, pattern=pattern, conjugates=conjugates, dtype=dtype)


def _apply(
    out: Pointer,
    *operands: Pointer,
    formula: Callable[..., Any],
    pattern: tuple[Any, ...],
    conjugates: tuple[bool, ...],
    dtype: torch.dtype,
) -> None:
    values = [each.load() if each.dtype.is_complex else each.load().to(computed_kind(dtype)) for each in operands]
    if dtype.is_complex:
        values = [x if isinstance(x, Complex) else Complex(*alike(x, 0)) for x in values]
    loaded = (value.conjugate() if flipped else value for value, flipped in zip(values, conjugates, strict=True))
    out.store(formula(*(next(loaded) if each is _OPERAND else each for each in pattern)))


def join_passes(plan: Plan) -> None:
    """Fuse consecutive elementwise steps that write the same large tensor, such as those that scale an image."""
    steps, plan.steps = plan.steps, []
    for step in steps:
        pair = [_links_of(each) for each in (*plan.steps[-1:], step)]
        if len(pair) < 2 or not all(pair) or plan.steps[-1].writes != step.writes:
            plan.steps.append(step)
            continue
        operands = [view for each in (plan.steps.pop(), step) for view in each.views[1:]]
        over(plan, _chain, step.writes, operands, cycles=0.5, links=pair[0] + pair[1])


def _links_of(step: Any) -> tuple[tuple[int, Options], ...]:
    """List the formulas that a step applies in turn, each as its number of operands and its options.

    The list is empty if the step cannot share a pass with its neighbours.
    """
    options = dict(step.options) if isinstance(step, Step) else {}
    if options.get("body") not in (_apply, _chain):
        return ()
    out, *operands = step.views
    if out.size < _LARGE or any(view.buffer is out.buffer and view != out for view in operands):
        return ()
    return dict(options["options"])["links"] if options["body"] is _chain else ((len(operands), options["options"]),)


def _chain(out: Pointer, *operands: Pointer, links: tuple[tuple[int, Options], ...]) -> None:
    for count, options in links:
        _apply(out, *operands[:count], **dict(options))
        operands = operands[count:]


def scalar(number: float, dtype: torch.dtype) -> View:
    return _scalar(repr(number), number, dtype)  # the text tells 0.0 from -0.0


@functools.lru_cache(1024)
def _scalar(_: str, number: float, dtype: torch.dtype) -> View:
    try:
        return View.holding(torch.tensor(number, dtype=dtype))
    except RuntimeError as error:  # the number does not fit the dtype, and each operator has its own rule for that
        raise Unsupported from error


def _same(x: Any) -> Any:
    return x


def copy(plan: Plan, out: View, source: View | float) -> None:
    """As `out.copy_(source)` or `out.fill_(source)`."""
    if not isinstance(source, View):
        return apply(plan, _same, out, source)
    if out.dtype == source.dtype and out.dtype.itemsize == 2:  # half-precision floats are copied as bits
        out, source = replace(out, dtype=torch.int16), replace(source, dtype=torch.int16)
    if not (out.dtype == source.dtype == torch.float32 and _transposed(plan, out, source.expand(out.shape))):
        apply(plan, _same, out, source, dtype=source.dtype)


def contiguous(plan: Plan, view: View) -> View:
    if view.is_contiguous:
        return view
    copy(plan, packed := View.new(view.shape, view.dtype), view)
    plan.densities[packed.buffer] = plan.density_of(view)
    return packed


@contextlib.contextmanager
def writing(plan: Plan, out: View) -> Iterator[View]:
    """Give the block a contiguous view to write to. If that is not `out` itself, it is copied to `out` afterwards."""
    yield (place := out if out.is_contiguous else View.new(out.shape, out.dtype))
    if place is not out:
        copy(plan, out, place)


def _transposed(plan: Plan, out: View, source: View) -> bool:
    """Copy by blocks, if the two views are contiguous along different axes. Returns whether it did."""
    *outer, (columns, (along, down)) = merged_axes(out.shape, [out.strides, source.strides])
    crossing = [axis for axis in outer if axis[1][1] == 1 and axis[0] % _BLOCK == 0]
    if along != 1 or down == 1 or columns % _BLOCK or not crossing:
        return False
    rows, (across, _) = crossing[0]
    outer.remove(crossing[0])
    axes = [*outer, (rows // _BLOCK, (across * _BLOCK, _BLOCK)), (columns // _BLOCK, (_BLOCK, down * _BLOCK))]
    lengths, strides = zip(*axes, strict=True)
    blocks = [view.laid_out(lengths, own) for view, own in zip((out, source), zip(*strides, strict=True), strict=True)]
    over(plan, _transpose, blocks[:1], blocks[1:], (across, down), registers=0, cycles=8)
    return True


def _transpose(out: Pointer, source: Pointer, across: Value, down: Value) -> None:
    a, b, c, d = (source.wide(_BLOCK)[down * i] for i in range(_BLOCK))
    for half, places in enumerate([(0, 4, 1, 5), (2, 6, 3, 7)]):
        first, second = a.shuffle(b, places), c.shuffle(d, places)
        for row, pairs in enumerate([(0, 1, 4, 5), (2, 3, 6, 7)], 2 * half):
            out.wide(_BLOCK)[across * row] = first.shuffle(second, pairs)
