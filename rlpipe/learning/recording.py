"""The base class of learners that record the computation of the loss and its gradient, and then replay it.

Each recording is regularly checked against an eager run of the Python code.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from rlpipe.algorithms.base import Loss
from rlpipe.compat.fallbacks import drop
from rlpipe.engine.tracing import GRADIENT, Checks, Tracer
from rlpipe.learning.learner import Learner
from rlpipe.replay.views import Batch
from rlpipe.spec.metrics import Tally
from rlpipe.spec.trees import tensors_of

# Replays a recording on a batch's tensors. It returns the loss and also sets the parameters' gradients.
Replay = Callable[[list[Tensor]], Loss]

# The number of updates that run eagerly on a batch shape before that shape is recorded. Libraries allocate memory and
# tune their kernels during their first calls.
_EAGER_UPDATES = 2


@dataclass(frozen=True)
class Recording:
    replay: Replay
    in_torch: Replay | None = None  # replays with torch's kernels, if `replay` uses native ones
    checks: Checks = field(default_factory=Checks)


class RecordingLearner(Learner):
    # The most batch shapes that have a recording at one time. On-policy batches differ a little in size.
    most_shapes: ClassVar[int]
    # Once that limit is reached, a new shape runs eagerly this many times before its recording replaces the oldest one.
    # This keeps the time spent on recording small.
    eager_updates_to_replace: ClassVar[float]

    def __init__(self, *arguments: Any, records: bool = True, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._tracer = Tracer(self.algorithm, list(dict.fromkeys([self.module, self.target])), self._device)
        self._tracer.is_trusted = records
        self._seen: Counter[tuple[Any, ...]] = Counter()
        self._recordings: dict[tuple[Any, ...], Recording] = {}

    def warn(self, tally: Tally) -> None:
        for message in self._tracer.warnings:
            tally.warn(message)
        super().warn(tally)

    def _record_update(self, batch: Batch, weights: Tensor) -> Recording:
        raise NotImplementedError

    def _eager(self, batch: Batch, weights: Tensor) -> Loss:
        return super()._backward(batch, weights)

    def _backward(self, batch: Batch, weights: Tensor) -> Loss:
        inputs = tensors_of((batch, weights))
        recording = self._recording_for(inputs, batch, weights) if self._tracer.is_trusted else None
        if recording and (
            self._tracer.may_replay(recording.checks) or self._passes_check(recording, inputs, batch, weights)
        ):
            return recording.replay(inputs)
        if not self._tracer.is_trusted:
            del recording  # a CUDA graph holds memory that the eager update may need
            self._recordings.clear()
        return self._eager(batch, weights)

    def _recording_for(self, inputs: list[Tensor], batch: Batch, weights: Tensor) -> Recording | None:
        key = tuple((tensor.shape, tensor.stride()) for tensor in inputs)
        if key not in self._recordings:
            self._seen[key] += 1
            is_full = len(self._recordings) == self.most_shapes
            if self._seen[key] <= (self.eager_updates_to_replace if is_full else _EAGER_UPDATES):
                return None
            del self._seen[key]
            if is_full:
                del self._recordings[next(iter(self._recordings))]
            made = self._tracer.record(lambda: self._eager(batch, weights), lambda: self._record_update(batch, weights))
            if made is None:
                return None
            self._recordings[key] = made
        return self._recordings[key]

    def _passes_check(self, recording: Recording, inputs: list[Tensor], batch: Batch, weights: Tensor) -> bool:
        in_torch = recording.in_torch
        try:
            return self._tracer.check(
                recording.checks,
                lambda: self._outputs(self._eager(batch, weights)),
                lambda: self._outputs(recording.replay(inputs)),
                (lambda: self._outputs(in_torch(inputs))) if in_torch else None,
            )
        except torch.OutOfMemoryError as error:  # a CUDA graph keeps its own activations beside the eager ones
            self._tracer.is_trusted = False
            drop("recorded updates", error)
            return False

    def _outputs(self, loss: Loss) -> dict[str, Tensor]:
        outputs = {"loss": loss.total, "priority": loss.priorities, "count": loss.count}
        outputs |= {f"metric {name}": torch.as_tensor(value) for name, value in loss.metrics.items()}
        for name, p in self.module.named_parameters():
            if p.requires_grad:
                outputs[GRADIENT + name] = torch.zeros_like(p) if p.grad is None else p.grad
        return {name: value.detach().flatten().clone() for name, value in outputs.items() if value is not None}
