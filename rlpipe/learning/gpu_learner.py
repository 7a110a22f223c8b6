"""A learner for GPUs. The host launches the next update while the GPU is still working on earlier ones."""

import functools
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.algorithms.base import Loss
from rlpipe.compat.fallbacks import Untraceable
from rlpipe.compat.kernels import copy_
from rlpipe.learning.learner import Launch, Priorities
from rlpipe.learning.recording import Recording, RecordingLearner
from rlpipe.replay.feed import Sample
from rlpipe.replay.views import Batch
from rlpipe.spec import metrics
from rlpipe.spec.errors import describe
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.trees import map_tensors, tensors_of

# The number of updates that the host may launch ahead of the GPU. New priorities and a diverged loss are therefore seen
# this many updates late.
_UPDATES_IN_FLIGHT = 2


@dataclass(frozen=True)
class _Pending:
    number: int
    keys: np.ndarray
    names: list[str]
    # The loss, the gradient's norm, the metrics in `names` and the priorities, in that order. This tensor is on the
    # host, and may be read once the event `arrived` has completed.
    report: Tensor
    arrived: torch.cuda.Event


class GpuLearner(RecordingLearner):
    # An on-policy run uses two or three minibatch sizes at a time, and each size needs its own CUDA graph.
    most_shapes, eager_updates_to_replace = 4, 200

    def __init__(self, *arguments: Any, graphs: bool = True) -> None:
        super().__init__(*arguments, records=graphs)
        self._copier, self._stream = self._new_stream(), self._new_stream()
        self._pending: deque[_Pending] = deque()
        self._pool: Any = None

    @property
    def has_graph(self) -> bool:
        return self._tracer.is_trusted and bool(self._recordings)

    def submit(self, sample: Sample, tally: metrics.Tally) -> list[Priorities]:
        return self.stage(sample)(tally)

    def stage(self, sample: Sample) -> Launch:
        with torch.cuda.stream(self._copier):
            batch, weights = map_tensors(self._upload, (sample.batch, torch.from_numpy(sample.weights)))
            return functools.partial(self._launch, sample, batch, weights, self._mark())

    def copy_weights(self) -> Callable[[], Arrays]:
        fetch, copied = super().copy_weights(), self._mark()

        def beside_the_updates() -> Arrays:
            with torch.cuda.stream(self._copier):
                copied.wait()
                return fetch()

        return beside_the_updates

    def _launch(
        self, sample: Sample, batch: Batch, weights: Tensor, uploaded: torch.cuda.Event, tally: metrics.Tally
    ) -> list[Priorities]:
        uploaded.wait()
        self._prepare(batch, sample.whole_round)
        loss = self._backward(batch, weights)
        total, norm, grads = self._reduce(loss, len(weights))
        limit = self.algorithm.settings.max_grad_norm
        self._step(grads, 1 if limit is None else (limit / norm).clamp(max=1))

        on_device = {
            name: value.squeeze() if value.ndim > 1 else value
            for name, value in loss.metrics.items()
            if isinstance(value, Tensor)
        }
        for name in loss.metrics.keys() - on_device.keys():
            tally.add(metrics.LEARNER_PREFIX + name, float(loss.metrics[name]))
        parts = [total, norm, *on_device.values(), *([] if loss.priorities is None else [loss.priorities])]
        with torch.no_grad():
            report = torch.hstack(parts).to("cpu", torch.float32, non_blocking=True)
        self._pending.append(_Pending(self.updates, sample.keys, list(on_device), report, self._mark()))
        return self._collect(_UPDATES_IN_FLIGHT, tally)

    def flush(self, tally: metrics.Tally) -> list[Priorities]:
        return super().flush(tally) + self._collect(0, tally)

    def _new_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def _mark(self) -> torch.cuda.Event:
        """Return an event that completes once the work queued so far on the current stream is done.

        A thread that waits for this event sleeps instead of spinning.
        """
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event

    def _upload(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:  # the replay buffer gathered it on the GPU, on the stream that runs the updates
            return tensor
        moved = tensor.pin_memory().to(self._device, non_blocking=True)
        # Without this, the copy stream could reuse the tensor's memory while an update is still reading it.
        moved.record_stream(torch.cuda.default_stream())
        return moved

    def _collect(self, leave: int, tally: metrics.Tally) -> list[Priorities]:
        finished = []
        while len(self._pending) > leave:
            update = self._pending.popleft()
            update.arrived.synchronize()
            numbers, priorities = np.split(update.report.numpy().copy(), [2 + len(update.names)])
            total, norm, *values = numbers.tolist()
            self._check(total, norm, update.number)
            self._record(tally, total, norm, dict(zip(update.names, values, strict=True)), priorities)
            finished += [(update.keys, priorities)] if len(priorities) else []
        return finished

    def _record_update(self, batch: Batch, weights: Tensor) -> Recording:
        self._check_that_it_never_waits(batch, weights)
        graph, recorded = torch.cuda.CUDAGraph(), map_tensors(Tensor.clone, (batch, weights))
        # The graphs share their activations' memory, so a replay overwrites the results of the others. That is safe,
        # since one stream runs the updates in turn, and each has used its loss and gradients before the next begins.
        self._pool = torch.cuda.graph_pool_handle() if self._pool is None else self._pool
        self._stream.wait_stream(torch.cuda.current_stream())
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # restores the stream, which a failed capture does not do
            torch.cuda.graph(graph, self._pool, stream=self._stream, capture_error_mode="thread_local"),
        ):
            loss = map_tensors(Tensor.detach, self._eager(*recorded))
        grads, places = [parameter.grad for parameter in self._parameters], tensors_of(recorded)

        def replay(inputs: list[Tensor]) -> Loss:
            copy_(places, inputs)
            graph.replay()
            for parameter, grad in zip(self._parameters, grads, strict=True):
                parameter.grad = grad
            return loss

        return Recording(replay)

    def _check_that_it_never_waits(self, batch: Batch, weights: Tensor) -> None:
        """Run the loss and its backward pass eagerly, and raise Untraceable if they synchronise with the GPU.

        Synchronising would make a graph capture fail, and a capture that fails half-way may leave the GPU's random
        generator unusable.
        """
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch warns that this debug mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._eager(batch, weights)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Untraceable(f"it waits for the GPU: {describe(error)}") from error
        finally:
            torch.cuda.set_sync_debug_mode(mode)
