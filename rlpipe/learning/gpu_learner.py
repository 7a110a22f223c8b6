"""Updates on a GPU that the host never waits for: it samples the next batch while the device works on the last."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.algorithms.base import Loss
from rlpipe.core import metrics
from rlpipe.learning.learner import Learner, Priorities, map_tensors
from rlpipe.replay.feed import Sample
from rlpipe.replay.views import Batch

_UPDATES_IN_FLIGHT = 2  # so priorities and a diverged loss are known this many updates late
_EAGER_UPDATES = 3  # of one shape, before a graph is captured: libraries allocate and tune at their first calls


@dataclass(frozen=True)
class _Pending:
    number: int
    keys: np.ndarray
    names: list[str]
    report: Tensor  # on the host once `arrived`: the loss, the gradient's norm, the named metrics, the priorities
    arrived: torch.cuda.Event


@dataclass(frozen=True)
class _Graph:
    shapes: list[torch.Size]
    inputs: list[Tensor]
    graph: torch.cuda.CUDAGraph
    loss: Loss
    grads: list[Tensor | None]


class GpuLearner(Learner):
    def __init__(self, *arguments: Any, graphs: bool = True) -> None:
        """`graphs` replays the kernels of one recorded loss, so it suits only a loss with no state in Python."""
        super().__init__(*arguments)
        self._copier, self._stream = torch.cuda.Stream(), torch.cuda.Stream()
        self._pending: deque[_Pending] = deque()
        self._wants_graph = graphs
        self._graph: _Graph | None = None
        self._shapes: deque[list[torch.Size]] = deque(maxlen=_EAGER_UPDATES)

    def submit(self, sample: Sample, tally: metrics.Tally) -> list[Priorities]:
        with torch.cuda.stream(self._copier):
            batch, weights = map_tensors((sample.batch, torch.from_numpy(sample.weights)), self._upload)
        torch.cuda.current_stream().wait_stream(self._copier)
        self._prepare(batch, sample.whole_round)
        loss = self._backward(batch, weights)
        total, norm, grads = self._reduce(loss, len(weights))
        if (limit := self.algorithm.settings.max_grad_norm) is not None:
            torch._foreach_mul_(grads, (limit / norm).clamp(max=1))
        self._step()

        on_device = {name: value for name, value in loss.metrics.items() if isinstance(value, Tensor)}
        for name in loss.metrics.keys() - on_device.keys():
            tally.add(metrics.LEARNER_PREFIX + name, float(loss.metrics[name]))
        parts = [total, norm, *on_device.values(), *([] if loss.priorities is None else [loss.priorities])]
        report = torch.cat([part.detach().flatten() for part in parts]).float().to("cpu", non_blocking=True)
        arrived = torch.cuda.Event()
        arrived.record()
        self._pending.append(_Pending(self.updates, sample.keys, list(on_device), report, arrived))
        return self._collect(_UPDATES_IN_FLIGHT, tally)

    def flush(self, tally: metrics.Tally) -> list[Priorities]:
        return self._collect(0, tally)

    def _upload(self, tensor: Tensor) -> Tensor:
        moved = tensor.pin_memory().to(self._device, non_blocking=True)
        moved.record_stream(torch.cuda.default_stream())  # or the copier could reuse its memory while it is read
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

    def _backward(self, batch: Batch, weights: Tensor) -> Loss:
        inputs: list[Tensor] = []
        map_tensors((batch, weights), inputs.append)
        shapes = [tensor.shape for tensor in inputs]
        if self._wants_graph and list(self._shapes) == [shapes] * _EAGER_UPDATES:
            self._wants_graph, self._graph = False, self._capture(shapes, inputs, batch, weights)
        self._shapes.append(shapes)
        if self._graph is None or self._graph.shapes != shapes:
            return super()._backward(batch, weights)
        for recorded, new in zip(self._graph.inputs, inputs, strict=True):
            recorded.copy_(new)
        self._graph.graph.replay()
        for parameter, grad in zip(self._parameters, self._graph.grads, strict=True):
            parameter.grad = grad
        return self._graph.loss

    def _capture(self, shapes: list[torch.Size], inputs: list[Tensor], batch: Batch, weights: Tensor) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            loss = map_tensors(super()._backward(batch, weights), Tensor.detach)
        return _Graph(shapes, inputs, graph, loss, [parameter.grad for parameter in self._parameters])
