"""How busy a learner's host keeps a device that takes 2.5 ms for an update of 512 Pong transitions.

The device is a clock. The host's work is the real one, on a network with the Nature CNN's layers but hardly any units,
and with full-size weights for the runners. Frames end on torch's `meta` device, which drops them.
"""

import itertools
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import ray
import torch
from common import job_of
from torch import Tensor

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.base import Loss
from rlpipe.algorithms.modules import algorithm_of, get_weights, make_module
from rlpipe.compat.kernels import copy_
from rlpipe.compat.ray_local import local_ray
from rlpipe.learning.gpu_learner import GpuLearner
from rlpipe.learning.loop import LearnerLoop
from rlpipe.learning.updates import ThreadedUpdates
from rlpipe.runtime.ray.process import enter
from rlpipe.runtime.ray.sources import RemoteRunners
from rlpipe.spec.fragment import Arrays, Fragment
from rlpipe.spec.reports import SLICE_S
from rlpipe.spec.trees import tensors_of

_UPDATE_S, _STEPS_PER_S, _RUNNERS, _ROUNDS, _ROUND_S = 0.0025, 12_500, 8, 3, 10
_RUN = ["env=atari", "network=nature_cnn", "network.precision=float32", "network.hidden=[]", "algorithm.batch_size=512"]
_RUN += ["replay.samples_per_insert=null", "replay.capacity=1_000_000", "evaluation.every_env_steps=null"]
_FULL = ["network.head_hidden=[512]"]
_THIN = ["network.head_hidden=[2]", "network.conv_filters=[[1,8,4],[1,4,2],[1,3,1]]"]


@dataclass
class _Event:
    at: float

    def wait(self) -> None:
        """The device waits, not the host."""

    def synchronize(self) -> None:
        if (left := self.at - time.perf_counter()) > 0:
            time.sleep(left)


class StandIn(GpuLearner):
    def __init__(self, algorithm: Any, full_size: Arrays) -> None:
        super().__init__(algorithm, 0, "cpu", graphs=False)
        self._full_size, self._free_at, self.launching_s = full_size, 0.0, 0.0
        self.scales.is_calibrated = True
        self._grads = [torch.full_like(parameter, 1e-3) for parameter in self._parameters]
        one, errors = torch.ones(()), torch.rand(64, algorithm.settings.batch_size)
        self._losses = itertools.cycle(Loss(one, each, {"q_mean": one, "td_error": one}) for each in errors)
        self._places: list[Tensor] = []

    def copy_weights(self) -> Callable[[], Arrays]:
        super().copy_weights()
        return self.get_weights

    def get_weights(self) -> Arrays:
        copies = {name: array.copy() for name, array in self._full_size.items()}
        assert all(np.isfinite(array).all() for array in copies.values())
        return copies

    def _launch(self, *arguments: Any) -> Any:
        start = time.thread_time()
        finished = super()._launch(*arguments)
        self.launching_s += time.thread_time() - start
        return finished

    def _backward(self, batch: Any, weights: Tensor) -> Loss:
        """As a graph is replayed: the inputs are copied, and the gradients are in their places."""
        inputs = [tensor for tensor in tensors_of((batch, weights)) if not tensor.is_meta]
        self._places = self._places or [tensor.clone() for tensor in inputs]
        copy_(self._places, inputs)
        self._free_at = max(self._free_at, time.perf_counter()) + _UPDATE_S
        for parameter, grad in zip(self._parameters, self._grads, strict=True):
            parameter.grad = grad
        return next(self._losses)

    def _new_stream(self) -> Any:
        return None

    def _mark(self) -> Any:
        return _Event(self._free_at)

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_meta else tensor.clone()


class _PacedTape:
    def __init__(self, fragments: list[Fragment]) -> None:
        self._fragments, self._due = itertools.cycle(fragments), math.inf

    def sample(self, weights: Any) -> Fragment:
        fragment = next(self._fragments)
        self._due = min(self._due, time.perf_counter()) + fragment.env_steps * _RUNNERS / _STEPS_PER_S
        time.sleep(max(0, self._due - time.perf_counter()))
        return fragment


def main() -> dict[str, list[float]]:
    job, full = job_of([*_RUN, *_THIN]), job_of([*_RUN, *_FULL])
    runner, learner = EnvRunner(job, 0), StandIn(algorithm_of(job), get_weights(make_module(algorithm_of(full))))
    fragments = [runner.sample() for _ in range(4)]
    with (
        local_ray(num_cpus=_RUNNERS, num_gpus=0),
        mock.patch("rlpipe.learning.trainee._make_learner", return_value=learner),
        mock.patch("rlpipe.learning.trainee._make_updates", return_value=ThreadedUpdates(learner, algorithm_of(job))),
        mock.patch("rlpipe.learning.feeds.replay_device", return_value="meta"),
    ):
        enter(job, threads=1)
        source = RemoteRunners(job.config.cluster)
        source.welcome({index: (0, ray.remote(_PacedTape).remote(fragments)) for index in range(_RUNNERS)})
        loop, rounds = LearnerLoop(job, source), []
        while (before := loop.advance(1).counters).updates < 2000:
            pass
        for _ in range(_ROUNDS):
            launching_s = learner.launching_s
            while (now := loop.advance(SLICE_S).counters).time_s < before.time_s + _ROUND_S:
                pass
            seconds, updates = now.time_s - before.time_s, now.updates - before.updates
            launching_ms = 1000 * (learner.launching_s - launching_s) / updates
            rounds.append((updates * _UPDATE_S / seconds, launching_ms, (now.env_steps - before.env_steps) / seconds))
            before = now
    return dict(zip(("busy", "launching_ms", "steps_per_s"), map(list, zip(*rounds, strict=True)), strict=True))


if __name__ == "__main__":
    print(json.dumps(main()))
