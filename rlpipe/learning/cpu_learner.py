"""Updates on a CPU that replay a recorded loss and gradient, with a slice of the batch for each thread."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rlpipe.algorithms.base import Loss
from rlpipe.learning.learner import gradient_norm
from rlpipe.learning.recording import Recording, RecordingLearner
from rlpipe.replay.views import Batch
from rlpipe.spec.errors import describe
from rlpipe.spec.trees import map_tensors, tensors_of

_MULTIPLY_ADDS_PER_THREAD = 50e6  # about a millisecond: less does not repay waking a thread and adding its gradient
_LEAST_ROWS_PER_THREAD = 8


@dataclass
class _Layout:
    """A tape gives the gradients' norm, the loss, the metrics [M], `fields` and the gradients."""

    metrics: list[str] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)  # those of `Loss` that are given, of priorities and count
    parameters: list[Tensor] = field(default_factory=list)  # those that get a gradient


class CpuLearner(RecordingLearner):
    """Its threads sleep while they wait, so they can share cores with runners.

    OpenMP's spin, and one that has lost its core stalls the others at every kernel.
    """

    most_shapes, eager_updates_to_replace = 32, 100

    def __init__(self, *arguments: Any, threads: int = 1) -> None:
        super().__init__(*arguments)
        self._threads = threads if self.algorithm.may_slice() else 1
        self._takes_threads = self._threads > 1
        self._pool = ThreadPoolExecutor(threads, "learner", torch.set_flush_denormal, (True,))
        self._reduced: tuple[Tensor, Tensor, list[Tensor]] | None = None  # if the last replay has done that too

    def _backward(self, batch: Batch, weights: Tensor) -> Loss:
        if self._takes_threads and torch.get_num_threads() > 1:
            torch.set_num_threads(1)
        return super()._backward(batch, weights)

    def _eager(self, batch: Batch, weights: Tensor) -> Loss:
        self._reduced = None
        return super()._eager(batch, weights)

    def _reduce(self, loss: Loss, items: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        return self._reduced or super()._reduce(loss, items)

    def _record_update(self, batch: Batch, weights: Tensor) -> Recording:
        from rlpipe.engine.tape import Tape  # late, since it may not load

        layout, inputs, size = _Layout(), tensors_of((batch, weights)), len(weights)

        def tape(rows: slice | None) -> Tape:
            return Tape(functools.partial(self._differentiate, layout, batch, weights, rows), inputs)

        whole = tape(None)
        recording = Recording(functools.partial(self._replay, layout, [whole], None), draws=whole.draws)
        worth = int(whole.multiply_adds / _MULTIPLY_ADDS_PER_THREAD)
        count = min(self._threads, worth, size // _LEAST_ROWS_PER_THREAD)
        if count > 1 and ("count" in layout.fields or any(len(tensor) != size for tensor in inputs)):
            self._stop_slicing("its loss is no plain mean over the batch's first axis")
        elif count > 1 and not (whole.draws and self._tracer.has_users_code):
            try:
                slices = [tape(slice(*ends)) for ends in pairwise(size * i // count for i in range(count + 1))]
            except Exception as error:  # the whole batch has just been recorded, so the loss needs that size
                self._stop_slicing(f"a slice raises {describe(error)}")
                return recording
            outputs = [each(inputs) for each in slices]
            flat = [output for each in outputs for output in each]
            merge = Tape(functools.partial(_merged, outputs, bool(layout.fields)), flat)
            recording.sliced = functools.partial(self._replay, layout, slices, merge)
        return recording

    def _stop_slicing(self, cause: str) -> None:
        super()._stop_slicing(cause)
        self._threads = 1
        if self.algorithm.sliceable:
            self._tracer.warnings.append(
                f"{type(self.algorithm).__name__} says `sliceable = True`, but with this network {cause}. "
                "One thread makes its updates"
            )

    def _replay(self, layout: _Layout, tapes: list[Any], merge: Any, inputs: list[Tensor]) -> Loss:
        elsewhere = [self._pool.submit(tape, inputs) for tape in tapes[1:]]
        outputs = tapes[0](inputs)
        if merge:
            outputs = merge(outputs + [output for future in elsewhere for output in future.result()])
        norm, total, numbers, *rest = outputs
        fields, grads = dict(zip(layout.fields, rest, strict=False)), rest[len(layout.fields) :]
        for parameter, grad in zip(layout.parameters, grads, strict=True):
            parameter.grad = grad
        self._reduced = (total, norm, grads) if self._group.size == 1 else None
        return Loss(total, metrics=dict(zip(layout.metrics, numbers.tolist(), strict=True)), **fields)

    def _differentiate(self, layout: _Layout, batch: Batch, weights: Tensor, rows: slice | None) -> list[Tensor]:
        size = len(weights)
        if rows:
            batch, weights = map_tensors(lambda tensor: tensor[rows], (batch, weights))
        share = torch.tensor(len(weights) / size)
        loss = self.algorithm.loss_in_units(self.module, self.target, batch, weights)
        found = torch.autograd.grad(loss.total.view(()), self._parameters, share, allow_unused=True)
        pairs = [(p, grad) for p, grad in zip(self._parameters, found, strict=True) if grad is not None]
        layout.metrics, layout.parameters = list(loss.metrics), [p for p, _ in pairs]
        layout.fields = [name for name in ("priorities", "count") if getattr(loss, name) is not None]
        with torch.no_grad():
            values = [torch.as_tensor(value, dtype=torch.float32) for value in loss.metrics.values()]
            values = [value.view(()) if value.ndim else value for value in values]
            grads, numbers = _own(pairs), torch.stack(values) if values else torch.zeros(0)
            head = [share, loss.total * share, numbers * share] if rows else [gradient_norm(grads), loss.total, numbers]
            fields = [torch.as_tensor(getattr(loss, name)) for name in layout.fields]
        return [*head, *fields, *grads]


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
