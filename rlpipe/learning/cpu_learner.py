"""A CPU learner that records the loss and its gradient, and replays them as native code."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rlpipe.algorithms.base import Loss
from rlpipe.compat.fallbacks import drop
from rlpipe.compat.kernels import copy_
from rlpipe.learning.learner import gradient_norm
from rlpipe.learning.recording import Recording, RecordingLearner
from rlpipe.replay.views import Batch
from rlpipe.spec.trees import map_tensors, tensors_of


@dataclass
class _Layout:
    """Describes a tape's outputs: the gradient norm, the loss, the metrics [M], the `fields`, and the gradients."""

    metrics: list[str] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)  # which of `Loss.priorities` and `Loss.count` are not None
    has_grad: list[bool] = field(default_factory=list)  # for each parameter


class CpuLearner(RecordingLearner):
    """Runs its native kernels on `threads` threads. These yield to other work, so they can share cores with runners."""

    most_shapes, eager_updates_to_replace = 8, 100

    def __init__(self, *arguments: Any, threads: int = 1) -> None:
        super().__init__(*arguments)
        # The result of `_reduce`, if the last replay has already computed it.
        self._reduced: tuple[Tensor, Tensor, list[Tensor]] | None = None
        try:
            from rlpipe.engine.native.crew import Crew  # late, since it may not load

            self._crew = Crew(threads)
            self._optimizers.step_natively(self._crew)
        except Exception as error:
            self._tracer.is_trusted = False
            drop("recorded updates and decisions", error)

    def _eager(self, batch: Batch, weights: Tensor) -> Loss:
        self._reduced = None
        return super()._eager(batch, weights)

    def _reduce(self, loss: Loss, items: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        return self._reduced or super()._reduce(loss, items)

    def _record_update(self, batch: Batch, weights: Tensor) -> Recording:
        from rlpipe.engine.tape import Tape  # late, since it may not load

        layout, recorded = _Layout(), map_tensors(Tensor.clone, (batch, weights))
        tape = Tape(functools.partial(self._differentiate, layout, *recorded), self._crew)
        replay = functools.partial(self._replay, layout, tensors_of(recorded))
        return Recording(functools.partial(replay, tape), functools.partial(replay, lambda: tape.in_torch()))

    def _replay(self, layout: _Layout, places: list[Tensor], run: Callable[[], Any], inputs: list[Tensor]) -> Loss:
        copy_(places, inputs)
        norm, total, numbers, *rest = run()
        fields, grads = dict(zip(layout.fields, rest, strict=False)), rest[len(layout.fields) :]
        following = iter(grads)
        for parameter, has_grad in zip(self._parameters, layout.has_grad, strict=True):
            if parameter.grad is not (grad := next(following) if has_grad else None):
                parameter.grad = grad
        self._reduced = (total, norm, grads) if self._group.size == 1 else None
        return Loss(total, metrics=dict(zip(layout.metrics, numbers.tolist(), strict=True)), **fields)

    def _differentiate(self, layout: _Layout, batch: Batch, weights: Tensor) -> list[Tensor]:
        loss = self.algorithm.loss_in_units(self.module, self.target, batch, weights)
        found = torch.autograd.grad(loss.total.view(()), self._parameters, allow_unused=True)
        pairs = [(p, grad) for p, grad in zip(self._parameters, found, strict=True) if grad is not None]
        layout.metrics, layout.has_grad = list(loss.metrics), [grad is not None for grad in found]
        layout.fields = [name for name in ("priorities", "count") if getattr(loss, name) is not None]
        with torch.no_grad():
            values = [torch.as_tensor(value, dtype=torch.float32).view(()) for value in loss.metrics.values()]
            grads, numbers = _own(pairs), torch.stack(values) if values else torch.zeros(0)
            fields = [torch.as_tensor(getattr(loss, name)) for name in layout.fields]
            return [gradient_norm(grads), loss.total, numbers, *fields, *grads]


def _own(grads: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Make the gradients look as `backward` leaves them: with their parameters' strides, and sharing no memory."""
    owned, taken = [], set()
    for parameter, grad in grads:
        if grad.stride() != parameter.stride() or grad.untyped_storage().data_ptr() in taken:
            grad = torch.empty_like(parameter).copy_(grad)
        owned.append(grad)
        taken.add(grad.untyped_storage().data_ptr())
    return owned
