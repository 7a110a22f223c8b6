"""Sums and extremes along some axes, and the layer normalisation that is made of them."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rlpipe.engine.kernels.grid import over
from rlpipe.engine.kernels.pointwise import contiguous, scalar
from rlpipe.engine.native.compiler import vectors
from rlpipe.engine.native.language import FLOAT, Value, Variable, constant, loop, select, spans
from rlpipe.engine.native.maths import at_least, multiply_add, sqrt
from rlpipe.engine.native.memory import STORED, Pointer, computed_kind
from rlpipe.engine.plan import Plan, Unsupported
from rlpipe.engine.views import View, merged_axes

Formula = Callable[..., Value]
_REGISTERS = 4  # this many independent sums hide the latency of an addition
_LONGEST_RUN = 1 << 12  # a longer float32 sum is split into two stages, to keep its rounding error small


def _first(x: Value) -> Value:
    return x


def reduce(
    plan: Plan, out: View, operands: Sequence[View], combine: Formula = operator.add, term: Formula = _first
) -> None:
    """Reduce `term(*operands)` with `combine`, along the axes where `out` has length 1. All views have one rank."""
    shape = operands[0].shape
    operands = [view.expand(shape) for view in operands]
    if any(view.dtype.is_complex or view.dtype not in STORED for view in (out, *operands)):
        raise Unsupported
    reduced = [length if kept == 1 else 1 for length, kept in zip(shape, out.shape, strict=True)]
    *outer, (count, strides) = merged_axes(reduced, [view.strides for view in operands])
    is_along = set(strides) <= {0, 1} and count >= 2 * vectors().lanes
    run = count // (_REGISTERS * vectors().lanes) if is_along else count
    if run > _LONGEST_RUN and combine is operator.add and out.dtype == torch.float32:
        parts = next((n for n in range(math.isqrt(run), 1, -1) if count % n == 0), 1)
        if run > _LONGEST_RUN * parts:
            raise Unsupported
        count //= parts
        outer.append((parts, tuple(stride * count for stride in strides)))
    lengths = [length for length, _ in outer]
    partial = View.new([*lengths, *out.shape], out.dtype) if outer else out
    starts = [
        view.laid_out(partial.shape, [*(steps[index] for _, steps in outer), *view.strides])
        for index, view in enumerate(operands)
    ]
    options: dict[str, Any] = {"combine": combine, "term": term, "cycles": 0.2 * count * len(operands)}
    if is_along:
        over(plan, _along, [partial], starts, (count,), registers=0, steps=strides, **options)
    else:
        is_packed = all(stride in (0, 1) for stride in merged_axes(partial.shape, _strides(partial, *starts))[-1][1])
        over(plan, _across, [partial], starts, (count, strides), registers=_REGISTERS * is_packed, **options)
    if outer:
        reduce(plan, out.unsqueeze(0), [partial.reshape(math.prod(lengths), *out.shape)], combine)


def _strides(*views: View) -> list[tuple[int, ...]]:
    return [view.strides for view in views]


def _across(out: Pointer, *arguments: Any, combine: Formula, term: Formula) -> None:
    """Reduce with vectors across the outputs, so that each lane computes a different result."""
    *operands, count, strides = arguments

    def term_at(i: Any) -> Value:
        values = (pointer[stride * i] for pointer, stride in zip(operands, strides, strict=True))
        return term(*(value.to(computed_kind(out.dtype)) for value in values))

    result = Variable(term_at(0))
    for i in loop(1, count):
        result.value = combine(result.value, term_at(i))
    out.store(result.value)


def _along(out: Pointer, *arguments: Any, combine: Formula, term: Formula, steps: tuple[int, ...]) -> None:
    """Reduce with vectors along the reduced axis, so that all lanes contribute to one result."""
    *operands, count = arguments
    kind = computed_kind(out.dtype)

    def term_at(i: Any, lanes: int) -> Value:
        pointers = (Pointer(p.address, p.dtype, lanes, step) for p, step in zip(operands, steps, strict=True))
        return term(*(pointer[pointer.step * i].to(kind) for pointer in pointers))

    start = constant(0, kind) if combine is operator.add else term_at(0, 1)  # a repeat cannot change a max or min
    out.store(_folded(count, lambda i, lanes: [term_at(i, lanes)], [start], combine)[0])


def _folded(
    count: Value,
    terms: Callable[[Value, int], Sequence[Value]],
    starts: Sequence[Value],
    combine: Formula = operator.add,
    registers: int = _REGISTERS,
) -> list[Value]:
    """Several reductions in one pass over a row. `terms(i, lanes)` gives their terms from the entry `i` on."""
    widths = [registers * vectors().lanes, vectors().lanes, 1]
    partial = {lanes: [Variable(start.spread(lanes)) for start in starts] for lanes in widths}
    for i, lanes in spans(0, count, widths):
        for variable, term in zip(partial[lanes], terms(i, lanes), strict=True):
            variable.value = combine(variable.value, term)
    results = []
    for widest, *narrower in zip(*partial.values(), strict=True):
        result = widest.value
        for each in (variable.value for variable in narrower):
            while result.lanes > each.lanes:
                half = result.lanes // 2
                result = combine(*(result.shuffle(result, range(first, first + half)) for first in (0, half)))
            result = combine(result, each)
        results.append(result)
    return results


def locate(plan: Plan, value: View, index: View, x: View, axis: int, largest: bool) -> None:
    """Find the first maximum or minimum along `axis`, and its index. A NaN wins. All views have the same rank."""
    if x.dtype.is_complex:
        raise Unsupported
    extras, first = (x.shape[axis], x.strides[axis]), x.narrow(axis, 0, 1)
    registers = 2 * (x.dtype == torch.float32 and x.strides[-1] == 1 != x.strides[axis])  # a result in each lane
    cycles = x.shape[axis] * (0.4 if registers else 2)
    over(plan, _locate, [value, index], [first], extras, registers=registers, cycles=cycles, largest=largest)


def _locate(value: Pointer, index: Pointer, x: Pointer, count: Value, stride: Value, *, largest: bool) -> None:
    best, place = Variable(x.load()), Variable(constant(0, "i32").spread(x.lanes))
    for i in loop(1, count):
        new, old = x[stride * i], best.value
        wins = ~(new <= old if largest else new >= old) & old.equals(old)
        best.value, place.value = select(wins, new, old), select(wins, i.to("i32"), place.value)
    value.store(best.value)
    index.store(place.value)


def layer_norm(
    plan: Plan, results: Sequence[View], x: View, weight: View | None, bias: View | None, eps: float, rectifies: bool
) -> None:
    """`results` are the output [N, W], and each row's mean and inverse deviation [N, 1]. `x` is contiguous [N, W]."""
    out, *statistics = results
    parameters = tuple(each and contiguous(plan, each) for each in (weight, bias))
    extras = (*parameters, scalar(eps, torch.float32), width := x.shape[1])
    rows = [out.narrow(1, 0, 1), *statistics], [x.narrow(1, 0, 1)]
    over(plan, _layer_norm, *rows, extras, registers=0, cycles=40 + width, rectifies=rectifies)


def _layer_norm(
    out: Pointer,
    means: Pointer,
    scales: Pointer,
    x: Pointer,
    weight: Pointer | None,
    bias: Pointer | None,
    eps: Pointer,
    width: Value,
    *,
    rectifies: bool,
) -> None:
    zero, share = [constant(0, FLOAT)], 1 / width.to(FLOAT)
    mean = _folded(width, lambda i, lanes: [x.wide(lanes)[i]], zero)[0] * share
    variance = _folded(width, lambda i, lanes: [(centred := x.wide(lanes)[i] - mean) * centred], zero)[0] * share
    scale = 1 / sqrt(variance + eps.load())
    for i, lanes in spans(0, width, [vectors().lanes, 1]):
        y = (x.wide(lanes)[i] - mean) * scale
        y = multiply_add(y, weight.wide(lanes)[i] if weight else 1, bias.wide(lanes)[i] if bias else 0)
        out.wide(lanes)[i] = at_least(y, 0) if rectifies else y
    means.store(mean)
    scales.store(scale)


def layer_norm_backward(
    plan: Plan, results: Sequence[View | None], grad: View, x: View, mean: View, scale: View, weight: View | None
) -> None:
    """`results` are the gradients of x [N, W], the weight and the bias [1, W]. `mean` and `scale` are [N, 1]."""
    of_x, of_weight, of_bias = results
    if of_x:
        firsts, width = [view.narrow(1, 0, 1) for view in (of_x, grad, x)], x.shape[1]
        extras = weight and contiguous(plan, weight), width
        over(plan, _layer_norm_backward, firsts[:1], [*firsts[1:], mean, scale], extras, registers=0, cycles=40 + width)
    if of_weight:
        reduce(plan, of_weight, [grad, x, mean, scale], term=_times_standardised)
    if of_bias:
        reduce(plan, of_bias, [grad])


def _times_standardised(grad: Value, x: Value, mean: Value, scale: Value) -> Value:
    return grad * ((x - mean) * scale)


def _layer_norm_backward(
    out: Pointer, grad: Pointer, x: Pointer, means: Pointer, scales: Pointer, weight: Pointer | None, width: Value
) -> None:
    mean, scale, share = means.load(), scales.load(), 1 / width.to(FLOAT)

    def parts(i: Value, lanes: int) -> tuple[Value, Value]:
        """The gradient of the standardised entries, and those entries."""
        return grad.wide(lanes)[i] * (weight.wide(lanes)[i] if weight else 1), (x.wide(lanes)[i] - mean) * scale

    def terms(i: Value, lanes: int) -> list[Value]:
        slope, standardised = parts(i, lanes)
        return [slope, slope * standardised]

    level, tilt = (total * share for total in _folded(width, terms, [constant(0, FLOAT)] * 2, registers=2))
    for i, lanes in spans(0, width, [vectors().lanes, 1]):
        slope, standardised = parts(i, lanes)
        out.wide(lanes)[i] = (slope - multiply_add(standardised, tilt, level)) * scale
