"""Updates that replay a recorded loss and gradient, and now and then check the recording against the code."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from rlpipe.algorithms.base import Loss
from rlpipe.compat.fallbacks import drop
from rlpipe.engine.tracing import Tracer, first_mismatch
from rlpipe.learning.learner import Learner
from rlpipe.replay.views import Batch
from rlpipe.spec.errors import describe
from rlpipe.spec.metrics import Tally
from rlpipe.spec.trees import tensors_of

Replay = Callable[[list[Tensor]], Loss]  # from the batch's tensors; it sets the parameters' gradients too

_EAGER_UPDATES = 2  # of one shape, before it is recorded: libraries allocate and tune at their first calls
# How far slices may lie from the whole, and how many checks in a row may miss that. bfloat16 rounds each slice's
# gradient, and rounding may flip an argmax. A class that has promised nothing gets no such allowance.
_IF_SLICEABLE, _OTHERWISE = (2e-2, 3), (1e-4, 1)


@dataclass
class Recording:
    whole: Replay
    sliced: Replay | None = None
    draws: bool = False  # random numbers, which slices get in another order, so that they cannot be checked
    misses: int = 0


class RecordingLearner(Learner):
    most_shapes: ClassVar[int]  # on-policy batches differ a little in size
    eager_updates_to_replace: ClassVar[float]  # the oldest shape, so that recording never takes much of the time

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
        if recording is None:
            return self._eager(batch, weights)
        if self._tracer.may_replay():
            return (recording.sliced or recording.whole)(inputs)
        try:
            return self._checked(recording, inputs, batch, weights)
        except torch.OutOfMemoryError as error:  # a CUDA graph keeps its own activations beside the eager ones
            self._tracer.is_trusted = False
            drop("recorded updates", error)
        finally:
            if not self._tracer.is_trusted:
                self._recordings.clear()
        del recording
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

    def _checked(self, recording: Recording, inputs: list[Tensor], batch: Batch, weights: Tensor) -> Loss:
        """An eager update, which the recording must match."""
        tracer, replayed = self._tracer, []
        try:
            for replay in filter(None, [recording.whole, None if recording.draws else recording.sliced]):
                with tracer.undone():
                    replayed.append(self._outputs(replay(inputs)))
        except Exception as error:
            tracer.distrust(f"its recording raises {describe(error).splitlines()[0]}")
        if not tracer.is_trusted:
            return self._eager(batch, weights)
        with tracer.watching():
            loss = self._eager(batch, weights)
        tracer.compare(replayed[0], eager := self._outputs(loss))
        if tracer.is_trusted and replayed[1:]:
            self._judge_slices(recording, replayed[1], eager)
        return loss

    def _judge_slices(self, recording: Recording, sliced: dict[str, Tensor], eager: dict[str, Tensor]) -> None:
        tolerance, most_misses = _IF_SLICEABLE if self.algorithm.sliceable else _OTHERWISE
        mismatch = first_mismatch(sliced, eager, tolerance)
        recording.misses = recording.misses + 1 if mismatch else 0
        if mismatch:
            self._tracer.check_next()
        if recording.misses == most_misses:
            self._stop_slicing(f"its {mismatch} is no plain mean over the batch")

    def _stop_slicing(self, cause: str) -> None:
        for recording in self._recordings.values():
            recording.sliced = None

    def _outputs(self, loss: Loss) -> dict[str, Tensor]:
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        outputs = {"loss": loss.total, "priority": loss.priorities, "count": loss.count}
        outputs |= {f"metric {name}": torch.as_tensor(value) for name, value in loss.metrics.items()}
        outputs["gradient"] = torch.cat([grad.flatten() for grad in grads])
        return {name: value.detach().flatten().clone() for name, value in outputs.items() if value is not None}
