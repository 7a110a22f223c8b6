"""Updates on a CPU that replay a recorded loss and gradient, with a slice of the batch for each thread."""

import functools
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rlpipe.algorithms.base import Loss
from rlpipe.compat.tape import Tape
from rlpipe.core.metrics import Tally
from rlpipe.learning.learner import Learner, Priorities, gradient_norm, map_tensors
from rlpipe.replay.views import Batch

_EAGER_UPDATES = 2  # of one shape, before it is recorded
_MOST_SHAPES = 32  # on-policy batches differ a little in size
_EAGER_UPDATES_TO_REPLACE = 100  # the oldest of those, so that recording never takes much of the time
_MULTIPLY_ADDS_PER_THREAD = 40e6  # about a millisecond: less does not repay waking a thread and adding its gradient
_LEAST_ROWS_PER_THREAD = 8


@dataclass
class _Recording:
    """Each slice gives the gradients' norm, the loss, the metrics [M], `fields` and the gradients. So does `merge`."""

    slices: list[Tape] = field(default_factory=list)
    merge: Tape | None = None  # of several slices' outputs
    metrics: list[str] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)  # those of `Loss` that are given, of priorities and count
    parameters: list[Tensor] = field(default_factory=list)  # those that get a gradient


class CpuLearner(Learner):
    """For a loss that decides nothing in Python.

    Its threads sleep while they wait, so they can share cores with runners. OpenMP's spin, and one that has lost its
    core stalls the others at every kernel.
    """

    def __init__(self, *arguments: Any, threads: int = 1) -> None:
        super().__init__(*arguments)
        self._threads = threads if self.algorithm.slices_batches else 1
        self._pool = ThreadPoolExecutor(threads, "learner", torch.set_flush_denormal, (True,))
        self._seen: Counter[tuple[Any, ...]] = Counter()
        self._recordings: dict[tuple[Any, ...], _Recording] = {}
        self._refusal: str | None = None
        self._reduced: tuple[Tensor, Tensor, list[Tensor]] | None = None  # if the last replay has done that too

    def flush(self, tally: Tally) -> list[Priorities]:
        if self._refusal:
            tally.warn(f"updates run slower, since this version of torch cannot record them: {self._refusal}")
        return []

    def _backward(self, batch: Batch, weights: Tensor) -> Loss:
        if self._threads > 1 and torch.get_num_threads() > 1:
            torch.set_num_threads(1)
        inputs = _tensors((batch, weights))
        key = tuple((tensor.shape, tensor.stride()) for tensor in inputs)
        if key not in self._recordings and not self._refusal:
            self._seen[key] += 1
            is_full = len(self._recordings) == _MOST_SHAPES
            if self._seen[key] > (_EAGER_UPDATES_TO_REPLACE if is_full else _EAGER_UPDATES):
                del self._seen[key]
                if is_full:
                    del self._recordings[next(iter(self._recordings))]
                try:
                    with torch.random.fork_rng(devices=[]):
                        self._recordings[key] = self._record_update(batch, weights)
                except RuntimeError as error:
                    self._refusal = str(error).strip().partition("\n")[0]
        if key not in self._recordings:
            return super()._backward(batch, weights)
        return self._replay(self._recordings[key], inputs)

    def _replay(self, recording: _Recording, inputs: list[Tensor]) -> Loss:
        elsewhere = [self._pool.submit(tape, inputs) for tape in recording.slices[1:]]
        outputs = recording.slices[0](inputs)
        if recording.merge:
            outputs = recording.merge(outputs + [output for future in elsewhere for output in future.result()])
        norm, total, numbers, *rest = outputs
        fields, grads = dict(zip(recording.fields, rest, strict=False)), rest[len(recording.fields) :]
        for parameter, grad in zip(recording.parameters, grads, strict=True):
            parameter.grad = grad
        self._reduced = (total, norm, grads) if self._group.size == 1 else None
        return Loss(total, metrics=dict(zip(recording.metrics, numbers.tolist(), strict=True)), **fields)

    def _reduce(self, loss: Loss, items: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        reduced, self._reduced = self._reduced, None
        return reduced or super()._reduce(loss, items)

    def _record_update(self, batch: Batch, weights: Tensor) -> _Recording:
        recording, inputs, size = _Recording(), _tensors((batch, weights)), len(weights)

        def tape(rows: slice | None) -> Tape:
            return Tape(functools.partial(self._differentiate, recording, batch, weights, rows), inputs)

        recording.slices = [whole := tape(None)]
        worth = int(whole.multiply_adds / _MULTIPLY_ADDS_PER_THREAD)
        count = min(self._threads, worth, size // _LEAST_ROWS_PER_THREAD)
        if count > 1:
            recording.slices = [tape(slice(*ends)) for ends in pairwise(size * i // count for i in range(count + 1))]
            outputs = [each(inputs) for each in recording.slices]
            merge = functools.partial(_merged, outputs, bool(recording.fields))
            recording.merge = Tape(merge, [output for each in outputs for output in each])
        return recording

    def _differentiate(self, recording: _Recording, batch: Batch, weights: Tensor, rows: slice | None) -> list[Tensor]:
        size = len(weights)
        if rows:
            batch, weights = map_tensors((batch, weights), lambda tensor: tensor[rows])
        share = torch.tensor(len(weights) / size)
        loss = self.algorithm.loss(self.module, self.target, batch, weights)
        found = torch.autograd.grad(loss.total, self._parameters, share, allow_unused=True)
        pairs = [(p, grad) for p, grad in zip(self._parameters, found, strict=True) if grad is not None]
        recording.metrics, recording.parameters = list(loss.metrics), [p for p, _ in pairs]
        recording.fields = [name for name in ("priorities", "count") if getattr(loss, name) is not None]
        with torch.no_grad():
            grads, numbers = _own(pairs), torch.stack([*map(torch.as_tensor, loss.metrics.values())])
            head = [share, loss.total * share, numbers * share] if rows else [gradient_norm(grads), loss.total, numbers]
        return [*head, *(getattr(loss, name) for name in recording.fields), *grads]


def _merged(slices: list[list[Tensor]], has_priorities: bool) -> list[Tensor]:
    """A slice's own norm means nothing, and a loss that can be sliced has no count."""
    _, total, numbers, *rest = zip(*slices, strict=True)
    priorities = [torch.cat(rest.pop(0))] if has_priorities else []
    sums = [functools.reduce(Tensor.add_, parts) for parts in (total, numbers, *rest)]
    return [gradient_norm(sums[2:]), *sums[:2], *priorities, *sums[2:]]


def _own(grads: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """As `backward` leaves them: laid out like their parameters, each in memory of its own."""
    owned: dict[int, Tensor] = {}
    for parameter, grad in grads:
        if grad.stride() != parameter.stride() or grad.data_ptr() in owned:
            grad = torch.empty_like(parameter).copy_(grad)
        owned[grad.data_ptr()] = grad
    return list(owned.values())


def _tensors(value: Any) -> list[Tensor]:
    """Those in its tuples, dicts and dataclasses. `map_tensors` would build them all anew."""
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return [tensor for part in value for tensor in _tensors(part)]
