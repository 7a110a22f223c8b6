"""A run's learners as the trial sees them: every call goes to all, in the same order."""

import dataclasses
import tempfile
import time
from collections import deque
from typing import Any

import ray

from rlpipe.core.errors import RunError
from rlpipe.core.job import Job
from rlpipe.core.reports import Progress, Snapshot
from rlpipe.distributed.actors import LearnerActor
from rlpipe.distributed.calls import no_answer, results, start_up_s
from rlpipe.distributed.placement import spawn
from rlpipe.distributed.process import Place
from rlpipe.distributed.sources import Fault, Handles

_STORAGE_PATIENCE = 10  # timeouts, to read or write a whole replay


class Learners:
    def __init__(self, job: Job, shared: ray.ObjectRef) -> None:
        self._cluster, self._timeout = job.config.cluster, job.config.cluster.timeout_s
        share = 0.5 if self._cluster.num_inference_servers else 1
        self.actors = [spawn(LearnerActor, 1 + rank, gpu_share=share) for rank in range(self._cluster.num_learners)]
        self._who = "the learner" if len(self.actors) == 1 else "a learner"
        self._rendezvous = tempfile.TemporaryDirectory(prefix="rlpipe-learners-")
        self._entered = [actor.enter.remote(shared, rank) for rank, actor in enumerate(self.actors)]
        self._slices: deque[list[ray.ObjectRef]] = deque()
        self._asked_at = 0.0
        self._calls: str | None = None  # to go ahead of the next slice
        self._is_in_step = True
        self.roster: list[Place] = []

    def wait_until_ready(self) -> None:
        places = results(self._entered, self._who, start_up_s(self._cluster))
        rendezvous: Any = f"{self._rendezvous.name}/store"
        if self._cluster.address and len(self.actors) > 1:
            (rendezvous,) = results([self.actors[0].host_rendezvous.remote()], self._who, self._timeout)
        self._call("setup", start_up_s(self._cluster), rendezvous)
        self.roster = [{"role": "learner", "index": rank, **place} for rank, place in enumerate(places)]

    def restore(self, state: Snapshot) -> None:
        self._call("restore", _STORAGE_PATIENCE * self._timeout, ray.put(state))

    def call_envs(self, calls: str) -> None:
        self._calls = calls

    def queue_slice(self, runners: list[Handles] | None) -> None:
        if self._calls is not None:
            for actor in self.actors:
                actor.call_envs.remote(self._calls)
            self._calls = None
        self._slices.append([a.advance.remote(runners[i] if runners else {}) for i, a in enumerate(self.actors)])
        self._asked_at = time.monotonic()

    @property
    def pending(self) -> list[ray.ObjectRef]:
        return self._slices[0] if self._slices else []

    def check_silence(self) -> None:
        if self._slices and time.monotonic() > self._asked_at + self._timeout:
            self._is_in_step = False
            raise no_answer(self._who, self._timeout)

    def take_slice(self) -> tuple[Progress, list[Fault]]:
        """The oldest slice's progress, of all learners as one."""
        (progress, faults), *others = self._results(self._slices.popleft(), self._timeout)
        for other, more in others:
            faults += more
            progress.tally.merge(other.tally)
            for name, value in other.gauges.items():
                progress.gauges[name] += value
        return progress, faults

    def checkpoint(self) -> Snapshot:
        if not self._is_in_step:
            raise RunError("the learners are out of step, so their state cannot be saved")
        if self._slices:  # a frozen learner gets no more patience for a save being due
            results(self._slices[-1], self._who, self._timeout)
        states = self._call("checkpoint", _STORAGE_PATIENCE * self._timeout)
        self._asked_at = time.monotonic()
        return dataclasses.replace(states[0], parts=[part for state in states for part in state.parts])

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor)
        self._rendezvous.cleanup()

    def _call(self, method: str, timeout: float, *arguments: Any) -> list[Any]:
        return results([getattr(actor, method).remote(*arguments) for actor in self.actors], self._who, timeout)

    def _results(self, refs: list[ray.ObjectRef], timeout: float) -> list[Any]:
        try:
            return results(refs, self._who, timeout)
        except RunError:
            self._is_in_step = len(self.actors) == 1  # the others wait in a collective that will never complete
            raise
