"""Compiles a plan and assigns memory to its buffers, so that it can be run repeatedly."""

import bisect
import functools
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.engine.native.compiler import address_of
from rlpipe.engine.native.crew import Crew
from rlpipe.engine.plan import Plan, Step
from rlpipe.engine.recorder import Call
from rlpipe.engine.views import Buffer, View

_LINE = 64  # bytes in a cache line


class Program:
    """A compiled plan. Each run overwrites the same `outputs`."""

    def __init__(self, plan: Plan, outputs: Sequence[View], crew: Crew) -> None:
        self.steps = _needed(plan.steps, outputs)
        self._places, nbytes = _placed(self.steps, outputs)
        self._arena = torch.zeros(nbytes, dtype=torch.uint8).untyped_storage()
        self._arguments: list[np.ndarray] = []
        self._parts: list[Callable[[], None]] = []
        for is_native, group in groupby(self.steps, lambda step: isinstance(step, Step)):
            steps = list(group)
            self._parts += [self._native(steps, crew)] if is_native else map(self._in_torch, steps)
        self._bad_index = self._tensor(plan.bad_index).numpy()
        self.outputs = [self._tensor(view) for view in outputs]

    def __call__(self) -> list[Tensor]:
        self._bad_index.fill(0)
        for part in self._parts:
            part()
        if self._bad_index:
            raise IndexError("an index is out of range, in gather, scatter, index_select or an embedding")
        return self.outputs

    def _native(self, steps: list[Any], crew: Crew) -> Callable[[], None]:
        words: list[int] = []

        def flatten(argument: Any) -> Any:
            """Returns the argument's part of the kernel's signature."""
            if isinstance(argument, tuple):
                return tuple(map(flatten, argument))
            if argument is None:
                return None
            if isinstance(argument, View):
                storage, start = self._memory(argument.buffer)
                words.append(storage.data_ptr() + start + argument.offset * argument.dtype.itemsize)
                return argument.dtype
            words.append(argument)
            return int

        compiled = [(len(words), address_of(step.kernel, flatten(step.arguments), step.options)) for step in steps]
        self._arguments.append(table := np.array(words, np.int64))
        tasks, first = [], table.ctypes.data
        for step, (start, kernel) in zip(steps, compiled, strict=True):
            tasks += crew.tasks_of(kernel, first + start * table.itemsize, step.count, step.cycles, step.grain)
        return crew.runner(tasks)

    def _in_torch(self, call: Any) -> Callable[[], None]:
        def real(value: Any) -> Any:
            if isinstance(value, View):
                return self._tensor(value)
            return list(map(real, value)) if isinstance(value, tuple) else value

        places = [None if view is None or view in call.changes else self._tensor(view) for view in call.results]
        if call.name == "randn_like" and "generator" not in call.kwargs:  # the same draws, with no copy
            return places[0].normal_  # type: ignore[return-value, union-attr]
        kwargs = {name: real(value) for name, value in call.kwargs.items()}
        return functools.partial(_run_in_torch, functools.partial(call.op, *real(call.args), **kwargs), places)

    def _memory(self, buffer: Buffer) -> tuple[torch.UntypedStorage, int]:
        return (self._arena, self._places[buffer]) if buffer.held is None else (buffer.held, 0)

    def _tensor(self, view: View) -> Tensor:
        storage, start = self._memory(view.buffer)
        offset = start // view.dtype.itemsize + view.offset
        tensor = torch.empty(0, dtype=view.dtype).set_(storage, offset, view.shape, view.strides)
        return tensor.conj() if view.is_conjugate else tensor


def _run_in_torch(op: Callable[[], Any], places: list[Tensor | None]) -> None:
    result = op()
    for place, made in zip(places, result if isinstance(result, tuple | list) else [result], strict=True):
        if place is not None:
            place.copy_(made)


def _needed(steps: Sequence[Step | Call], outputs: Sequence[View]) -> list[Step | Call]:
    """Leave out the steps whose results nothing reads."""
    read, needed = {view.buffer for view in outputs}, []
    for step in reversed(steps):
        if step.has_side_effects or any(view.buffer.held is not None or view.buffer in read for view in step.writes):
            read.update(view.buffer for view in step.views)
            needed.append(step)
    return needed[::-1]


def _placed(steps: Sequence[Step | Call], outputs: Sequence[View]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's byte offset in one block of memory, and the size of that block.

    A buffer's memory is reused after its last step, so that the program's data stays in the CPU's cache.
    """
    uses = [[view.buffer for view in step.views if view.buffer.held is None] for step in steps]
    uses.append([view.buffer for view in outputs if view.buffer.held is None])
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    places: dict[Buffer, int] = {}
    gaps: list[tuple[int, float]] = [(0, np.inf)]  # the start and end of each free range, in order
    size = 0
    for index, buffers in enumerate(uses):
        lengths = {buffer: (buffer.nbytes // _LINE + 1) * _LINE for buffer in buffers}
        for buffer, length in lengths.items():
            if buffer not in places:
                gap = next(i for i, (start, end) in enumerate(gaps) if end - start >= length)
                places[buffer], end = gaps[gap]
                gaps[gap : gap + 1] = [(places[buffer] + length, end)] * (places[buffer] + length < end)
                size = max(size, places[buffer] + length)
        for buffer, length in lengths.items():
            if last_use[buffer] == index:
                _release(gaps, places[buffer], places[buffer] + length)
    return places, size


def _release(gaps: list[tuple[int, float]], start: int, end: float) -> None:
    at = bisect.bisect(gaps, (start, end))
    if gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at -= 1
        start = gaps.pop(at)[0]
    gaps.insert(at, (start, end))
