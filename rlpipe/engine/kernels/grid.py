"""The loop nest that most kernels share. It visits the entries of several views of one shape, with any strides."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rlpipe.engine.native.compiler import Options, vectors
from rlpipe.engine.native.language import Value, loop, spans
from rlpipe.engine.native.memory import STORED, Pointer
from rlpipe.engine.plan import Plan, Step, Unsupported
from rlpipe.engine.views import View, merged_axes, views_in


def over(
    plan: Plan,
    body: Callable[..., None],
    outputs: Sequence[View],
    inputs: Sequence[View],
    extras: tuple[Any, ...] = (),
    *,
    registers: int = 1,
    cycles: float = 0.3,
    is_serial: bool = False,
    **options: Any,
) -> None:
    """Add a step that calls `body(*pointers, *extras, **options)` for every entry.

    Args:
        plan: The plan that the step is added to.
        body: Emits the loop's body. It gets a pointer for each output and input, all with the same number of lanes.
        outputs: The views that the body writes to. They all have the same shape.
        inputs: The views that the body reads. They are broadcast to that shape.
        extras: Integers, None, and views that the body indexes itself.
        registers: The most vector registers of entries that the body handles at once. With 0, it gets single entries.
        cycles: The estimated CPU cycles for one entry.
        is_serial: True if several entries write to the same place, so that threads cannot share the step.
        options: Python values. The body is compiled separately for each combination of them.
    """
    shape = outputs[0].shape
    views = (*outputs, *(view.expand(shape) for view in inputs))
    if any(view.dtype not in STORED for view in views_in((views, extras))):
        raise Unsupported
    if not math.prod(shape):
        return
    lengths, strides = zip(*merged_axes(shape, [view.strides for view in views]), strict=True)
    # We leave out the vector widths that are longer than a row, since fewer variants take less time to compile.
    widths = [width for width in (registers * vectors().lanes, vectors().lanes) if registers and width <= lengths[-1]]
    steps = tuple(stride if widths and stride in (0, 1) else None for stride in strides[-1])
    shared = {"body": body, "widths": (*dict.fromkeys(widths), 1), "steps": steps, "options": tuple(options.items())}
    arguments, cost = (views, lengths, strides, extras), 0 if is_serial else cycles * math.prod(shape)
    grain = widths[0] if widths and len(lengths) == 1 else 1
    plan.add(Step(_grid, arguments, tuple(shared.items()), tuple(outputs), lengths[0], cost, grain))


def _grid(
    start: Value,
    stop: Value,
    pointers: tuple[Pointer, ...],
    lengths: tuple[Value, ...],
    strides: tuple[tuple[Value, ...], ...],
    extras: tuple[Any, ...],
    *,
    body: Callable[..., None],
    widths: tuple[int, ...],
    steps: tuple[int | None, ...],
    options: Options,
) -> None:
    def visit(axis: int, here: Sequence[Pointer]) -> None:
        first, end = (0, lengths[axis]) if axis else (start, stop)
        if axis < len(lengths) - 1:
            for i in loop(first, end):
                visit(axis + 1, [pointer + i * stride for pointer, stride in zip(here, strides[axis], strict=True)])
            return
        known = [stride if step is None else step for step, stride in zip(steps, strides[axis], strict=True)]
        for i, lanes in spans(first, end, widths):
            moved = [(pointer + i * step, step) for pointer, step in zip(here, known, strict=True)]
            body(*(Pointer(at.address, at.dtype, lanes, step) for at, step in moved), *extras, **dict(options))

    visit(0, pointers)
