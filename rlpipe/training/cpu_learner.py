"""Updates on a CPU that replay a recorded loss and gradient, with a slice of the batch for each thread."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rlpipe.algorithms.base import Loss
from rlpipe.core.metrics import Tally
from rlpipe.replay.views import Batch
from rlpipe.training.learner import Learner, Priorities, gradient_norm, map_tensors
from rlpipe.training.tape import Tape

_EAGER_UPDATES = 2  # of one shape, before it is recorded
_MOST_SHAPES = 32  # on-policy batches differ a little in size
_MULTIPLY_ADDS_PER_THREAD = 40e6  # about a millisecond: less does not repay waking a thread and adding its gradient
_LEAST_ROWS_PER_THREAD = 8


@dataclass(frozen=True)
class _Recording:
    rows: slice | None  # of the batch, unless it takes all
    tape: Tape  # gives the gradients' norm (of a whole batch), the loss, the metrics [M], `fields`, the gradients
    metrics: list[str]
    fields: list[str]  # those of `Loss` that are given, of priorities and count
    parameters: list[Tensor]  # those that get a gradient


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
        self._recordings: dict[tuple[Any, ...], list[_Recording]] = {}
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
        if key not in self._recordings and len(self._recordings) < _MOST_SHAPES and not self._refusal:
            self._seen[key] += 1
            if self._seen[key] > _EAGER_UPDATES:
                try:
                    with torch.random.fork_rng(devices=[]):
                        self._recordings[key] = self._record_slices(batch, weights)
                except RuntimeError as error:
                    self._refusal = str(error).strip().partition("\n")[0]
        if key not in self._recordings:
            return super()._backward(batch, weights)
        return self._replay(self._recordings[key], inputs)

    def _replay(self, recordings: list[_Recording], inputs: list[Tensor]) -> Loss:
        first, *others = recordings
        elsewhere = [self._pool.submit(r.tape, [x[r.rows] for x in inputs]) for r in others]
        norm, total, numbers, *rest = first.tape([x[first.rows] for x in inputs] if others else inputs)
        fields, grads = dict(zip(first.fields, rest, strict=False)), rest[len(first.fields) :]
        for future in elsewhere:
            _, more_total, more_numbers, *rest = future.result()
            torch._foreach_add_([total, numbers, *grads], [more_total, more_numbers, *rest[len(fields) :]])
            if fields:  # a loss that slices has priorities alone
                fields["priorities"] = torch.cat([fields["priorities"], rest[0]])
        for parameter, grad in zip(first.parameters, grads, strict=True):
            parameter.grad = grad
        self._reduced = None if others or self._group.size > 1 else (total, norm, grads)
        return Loss(total, metrics=dict(zip(first.metrics, numbers.tolist(), strict=True)), **fields)

    def _reduce(self, loss: Loss, items: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        reduced, self._reduced = self._reduced, None
        return reduced or super()._reduce(loss, items)

    def _record_slices(self, batch: Batch, weights: Tensor) -> list[_Recording]:
        whole, size = self._record_rows(batch, weights, None), len(weights)
        worth = int(whole.tape.multiply_adds / _MULTIPLY_ADDS_PER_THREAD)
        slices = min(self._threads, worth, size // _LEAST_ROWS_PER_THREAD)
        if slices < 2:
            return [whole]
        edges = pairwise(size * i // slices for i in range(slices + 1))
        return [self._record_rows(batch, weights, slice(*edge)) for edge in edges]

    def _record_rows(self, batch: Batch, weights: Tensor, rows: slice | None) -> _Recording:
        size = len(weights)
        if rows:
            batch, weights = map_tensors((batch, weights), lambda tensor: tensor[rows])
        metrics: list[str] = []
        fields: list[str] = []
        parameters: list[Tensor] = []
        share = torch.tensor(len(weights) / size)

        def run() -> list[Tensor]:
            loss = self.algorithm.loss(self.module, self.target, batch, weights)
            found = torch.autograd.grad(loss.total, self._parameters, share, allow_unused=True)
            grads = [(p, grad) for p, grad in zip(self._parameters, found, strict=True) if grad is not None]
            metrics.extend(loss.metrics)
            fields.extend(name for name in ("priorities", "count") if getattr(loss, name) is not None)
            parameters.extend(p for p, _ in grads)
            with torch.no_grad():
                owned, numbers = _own(grads), torch.stack([*map(torch.as_tensor, loss.metrics.values())])
                if rows:
                    head = [share, loss.total * share, numbers * share]
                else:
                    head = [gradient_norm(owned), loss.total, numbers]
                return [*head, *(getattr(loss, name) for name in fields), *owned]

        return _Recording(rows, Tape(run, _tensors((batch, weights))), metrics, fields, parameters)


def _own(grads: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """As `backward` leaves them: laid out like their parameters, each in memory of its own."""
    owned: dict[int, Tensor] = {}
    for parameter, grad in grads:
        if grad.stride() != parameter.stride() or grad.data_ptr() in owned:
            grad = torch.empty_like(parameter).copy_(grad)
        owned[grad.data_ptr()] = grad
    return list(owned.values())


def _tensors(value: Any) -> list[Tensor]:
    """Those that `map_tensors` visits, without building anything."""
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return [tensor for part in value for tensor in _tensors(part)]
