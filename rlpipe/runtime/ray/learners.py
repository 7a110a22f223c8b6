"""A run's learners as the trial sees them: every call goes to all, in the same order."""

import dataclasses
import tempfile
from collections import deque
from typing import Any

import ray

from rlpipe.runtime.ray.actors import LearnerActor
from rlpipe.runtime.ray.nodes import reach_folder
from rlpipe.runtime.ray.placement import spawn
from rlpipe.runtime.ray.process import Place
from rlpipe.runtime.ray.relay import this_node
from rlpipe.runtime.ray.sources import Fault, Handles
from rlpipe.runtime.ray.supervision import Supervised, start_up_s, take_all
from rlpipe.spec.errors import RunError, SaveError
from rlpipe.spec.job import Job
from rlpipe.spec.reports import Progress, Snapshot
from rlpipe.spec.rivals import Pool

_STORAGE_PATIENCE = 10  # the time to read or write a whole replay, in multiples of cluster.timeout_s
# During the first updates, a slice may take this many times cluster.timeout_s, because numba compiles, cuDNN loads and
# graphs are recorded.
_WARM_UP_PATIENCE, _WARM_UP_UPDATES = 5, 10


class Learners:
    """All of a run's learners. They train in slices: calls that each last about `SLICE_S` and return the progress.

    A single learner is never replaced alone, since the others' state would be ahead of the replacement's.
    """

    kind: type = LearnerActor
    name = "the learner"
    slices_ahead = 2  # with a second slice queued, the learners never wait for the trial

    def __init__(self, job: Job, shared: ray.ObjectRef) -> None:
        self._job = job
        cluster = self._cluster = job.config.cluster
        share = 0.5 if cluster.num_inference_servers else 1
        actors = [spawn(self.kind, 1 + rank, gpu_share=share) for rank in range(cluster.num_learners)]
        self.members = [Supervised("a learner" if actors[1:] else self.name, a, cluster.timeout_s) for a in actors]
        for rank, member in enumerate(self.members):
            member.ask("enter", shared, rank, patience=start_up_s(cluster))
        self.rendezvous = tempfile.TemporaryDirectory(prefix="rlpipe-learners-")
        self.roster: list[Place] = []
        self.calls = ""  # all calls to the environments so far
        self.pool: Pool = ()  # the opponents for self-play
        self.finished: deque[list[Any]] = deque()  # results of slices that were collected early, before a checkpoint
        self._told: tuple[list[Handles], str, Pool] = ([], "", ())
        self._is_in_step = True
        self._restored_updates, self._is_warm = 0, False

    def wait_until_ready(self) -> None:
        places, first = take_all(self.members), self.members[0]
        self.roster = [{"role": "learner", "index": rank, **place} for rank, place in enumerate(places)]
        self._reach_run_folder()
        rendezvous: Any = f"{self.rendezvous.name}/store"
        if self._cluster.address and len(self.members) > 1:
            first.ask("host_rendezvous")
            rendezvous = first.take()
        self._call("setup", start_up_s(self._cluster), rendezvous)

    def restore(self, state: Snapshot) -> None:
        self._restored_updates = state.counters.updates
        self._call("restore", _STORAGE_PATIENCE * self._cluster.timeout_s, ray.put(state))

    def queue_slice(self, runners: list[Handles]) -> None:
        """Queue one more slice. The runners, the calls and the pool are sent only if one of them has changed."""
        news = runners, self.calls, self.pool
        is_news, self._told = news != self._told, news
        patience = self._cluster.timeout_s * (1 if self._is_warm else _WARM_UP_PATIENCE)
        for member, handles in zip(self.members, runners, strict=True):
            member.ask("advance", *((handles, self.calls, self.pool) if is_news else ()), patience=patience)

    def take_slice(self) -> tuple[Progress, list[Fault]]:
        """Return the oldest slice's progress, merged over all learners, and the faults of their runners."""
        (progress, faults), *others = self.finished.popleft() if self.finished else self._wait_for_slice()
        self._is_warm = progress.counters.updates >= self._restored_updates + _WARM_UP_UPDATES
        for other, more in others:
            faults += more
            progress.tally.merge(other.tally)
            for name, value in other.gauges.items():
                progress.gauges[name] += value
        return progress, faults

    def stop(self) -> list[Progress]:
        return [self.take_slice()[0] for _ in range(len(self.finished) + len(self.members[0].pending))]

    def checkpoint(self, is_last: bool) -> Snapshot:
        if not self._is_in_step:
            raise RunError("the learners are out of step, so their state cannot be saved")
        while self.members[0].pending:
            self.finished.append(self._wait_for_slice())
        try:
            states = self._call("checkpoint", _STORAGE_PATIENCE * self._cluster.timeout_s, is_last)
        except RunError as error:  # a GPU's queued updates finish only here, and one of them may have failed
            self._is_in_step = len(self.members) == 1 or isinstance(error, SaveError)
            raise
        return dataclasses.replace(states[0], parts=[part for state in states for part in state.parts])

    def _reach_run_folder(self) -> None:
        """Make any learner that cannot see the run folder save and load its replay through the trial's node."""
        job, patience = self._job, _STORAGE_PATIENCE * self._cluster.timeout_s
        if job.config.replay.enabled:
            # Each file gets half of the time limit, so that the learner reports an error before it is considered
            # frozen.
            self._call("__ray_call__", patience, reach_folder, job.storage, job.token, this_node(), patience / 2)

    def _call(self, method: str, patience: float, *arguments: Any) -> list[Any]:
        for member in self.members:
            member.ask(method, *arguments, patience=patience)
        return take_all(self.members)

    def _wait_for_slice(self) -> list[Any]:
        try:
            return take_all(self.members)
        except RunError:
            self._is_in_step = len(self.members) == 1  # the others wait in a collective that will never complete
            raise
