"""Native passes over all of a network's parameters: Adam's step with gradient clipping, and Polyak averaging."""

import functools
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.engine.formulas import lerp
from rlpipe.engine.native.compiler import address_of, vectors
from rlpipe.engine.native.crew import Crew
from rlpipe.engine.native.language import Value, spans
from rlpipe.engine.native.maths import multiply_add, sqrt
from rlpipe.engine.native.memory import Pointer
from rlpipe.engine.views import View

Columns = Sequence[Sequence[Tensor]]


class Pass:
    """Calls `body(*pointers, *numbers)` for each entry of some lists of tensors, with one pointer for each list."""

    def __init__(self, body: Callable[..., None], crew: Crew | None = None) -> None:
        self._body, self._crew = body, crew or Crew()
        self._addresses: list[int] = []
        self._sizes: list[int] = []
        self._run: Callable[[], None] = lambda: None
        self._fits = False

    def __call__(self, columns: Columns, *numbers: float) -> bool:
        """Run the pass and return True if corresponding tensors are dense float32 with one layout, or else False."""
        if (addresses := list(map(Tensor.data_ptr, chain(*columns)))) != self._addresses:
            self._addresses, self._fits = addresses, all(map(_lie_alike, zip(*columns, strict=True)))
            if self._fits:
                self._aim_at(columns, len(numbers))
        if self._fits:
            self._numbers[:] = numbers
            self._run()
        return self._fits

    def _aim_at(self, columns: Columns, count: int) -> None:
        if (sizes := [tensor.numel() for tensor in columns[0]]) != self._sizes:
            self._sizes, self._numbers = sizes, np.zeros(count, np.float32)
            self._words = np.full((len(sizes), len(columns) + 1), self._numbers.ctypes.data)
            signature = (torch.float32,) * len(columns), torch.float32
            kernel = address_of(_each_entry, signature, (("body", self._body), ("count", count)))
            split = functools.partial(self._crew.tasks_of, kernel, grain=vectors().lanes)
            rows = zip(self._words, sizes, strict=True)
            self._run = self._crew.runner([task for row, n in rows for task in split(row.ctypes.data, n, n * 1.5)])
        self._words[:, :-1] = np.reshape(self._addresses, (len(columns), -1)).T


def _lie_alike(tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    if not all(each.is_cpu and each.dtype == torch.float32 and each.layout == torch.strided for each in tensors):
        return False
    if first.is_contiguous():
        return all(each.shape == first.shape and each.is_contiguous() for each in tensors)
    views = [View.holding(each) for each in tensors]
    return views[0].is_dense and all(view.order == views[0].order for view in views)


def _each_entry(start: Value, stop: Value, pointers: Any, numbers: Pointer, *, body: Any, count: int) -> None:
    values = [numbers[index] for index in range(count)]
    for i, lanes in spans(start, stop, [vectors().lanes, 1]):
        body(*(pointer.wide(lanes) + i for pointer in pointers), *values)


def adam(parameter: Pointer, grads: Pointer, means: Pointer, squares: Pointer, *numbers: Value) -> None:
    """Adam's step for one entry. The caller has folded the two bias corrections into `rate` and `correction`."""
    clipping, rate, correction, mean_weight, square_weight, eps = numbers
    grad, mean, square = grads.load() * clipping, means.load(), squares.load()
    means.store(mean := multiply_add(mean_weight, grad - mean, mean))
    squares.store(square := multiply_add(square_weight, grad * grad - square, square))
    parameter.store(parameter.load() - rate * mean / multiply_add(sqrt(square), correction, eps))


def follow(copy: Pointer, original: Pointer, weight: Value) -> None:
    copy.store(lerp(copy.load(), original.load(), weight))
