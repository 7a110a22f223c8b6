"""The Ray actors, which are thin wrappers around the objects that the inline runtime uses.

Each actor builds its object in `setup`, because Ray garbles the error of a constructor. torch is imported there too, so
that the trial's process does not spend time loading it.
"""

import datetime
import functools
import os
from typing import Any

import ray

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.learning.sources import FragmentSource
from rlpipe.runtime.ray.inference import RemoteExplorer
from rlpipe.runtime.ray.process import Place, enter
from rlpipe.runtime.ray.relay import this_node
from rlpipe.runtime.ray.sources import Fault, Handles, Parcel, RemoteRunners
from rlpipe.spec.fragment import Fragment, Weights
from rlpipe.spec.group import Group
from rlpipe.spec.job import Job
from rlpipe.spec.reports import SLICE_S, Evaluation, EvaluationRequest, Progress, Snapshot
from rlpipe.spec.rivals import Pool

_PUSH_S = 0.5


class RunnerActor:
    def ping(self) -> None:
        """Do nothing. The answer shows that Ray has placed the actor on a node."""

    def node(self) -> str:
        return this_node()

    def setup(self, job: Job, index: int, restart_count: int, server: Any = None) -> Place:
        place = enter(job, threads=None if server and not job.config.env.self_play else 1)
        self._runner: Any
        if job.config.transport.kind == "redis":
            from rlpipe.runtime.redis.runner import RedisRunner

            self._runner = RedisRunner(job, index, restart_count)
        else:
            self._runner = EnvRunner(
                job, index, restart_count, functools.partial(RemoteExplorer, server) if server else None
            )
        return place

    def sample(self, weights: Weights | Parcel | None) -> Fragment:
        return self._runner.sample(weights)

    def push(self) -> int:
        return self._runner.advance(_PUSH_S)

    def close(self) -> None:
        self._runner.close()


class LearnerActor:
    def enter(self, job: Job, rank: int) -> Place:
        """Prepare this process for the job.

        This is separate from `setup`, so that all learners are placed and have loaded torch before any of them waits
        for the others.
        """
        self._job, self._rank = job, rank
        self._rendezvous: Any = None
        return enter(job, job.config.cluster.num_threads_per_learner)

    def host_rendezvous(self) -> tuple[str, int]:
        from rlpipe.runtime.ray.group import host_store

        self._rendezvous = host_store(ray.util.get_node_ip_address())
        return self._rendezvous.host, self._rendezvous.port

    def setup(self, rendezvous: str | tuple[str, int]) -> None:
        from rlpipe.learning.loop import LearnerLoop

        job, cluster = self._job, self._job.config.cluster
        self._remote = RemoteRunners(cluster)
        self._source: FragmentSource = self._remote
        if job.config.transport.kind == "redis":
            from rlpipe.runtime.redis.source import RedisSource

            self._source = RedisSource(job, self._rank)
        self._loop = LearnerLoop(job, self._source, self._join(rendezvous) if cluster.num_learners > 1 else None)

    def restore(self, state: Snapshot) -> None:
        self._loop.restore(state)

    def advance(self, runners: Handles | None = None, calls: str = "", pool: Pool = ()) -> tuple[Progress, list[Fault]]:
        if runners is not None:
            self._remote.welcome(runners)
            self._loop.calls, self._loop.pool = calls, pool
        progress = self._loop.advance(SLICE_S)
        faults, self._remote.faults = self._remote.faults, []
        return progress, faults

    def checkpoint(self, is_last: bool = False) -> Snapshot:
        return self._loop.checkpoint(is_last)

    def close(self) -> None:
        self._source.close()

    def _join(self, rendezvous: str | tuple[str, int]) -> Group:
        import torch.distributed as dist

        from rlpipe.runtime.ray.group import TorchGroup, gpus_of_the_node, use_interface_of

        cluster = self._job.config.cluster
        use_interface_of(ray.util.get_node_ip_address())
        store = self._rendezvous or (
            dist.FileStore(rendezvous) if isinstance(rendezvous, str) else dist.TCPStore(*rendezvous)
        )
        nccl = cluster.num_gpus_per_learner == 1
        if nccl and (own := os.environ.get("CUDA_VISIBLE_DEVICES")):  # CUDA reads the variable only at start-up
            store.set_timeout(datetime.timedelta(seconds=cluster.timeout_s))
            visible = gpus_of_the_node(store, self._rank, cluster.num_learners, this_node(), own)
            os.environ["CUDA_VISIBLE_DEVICES"] = visible
        return TorchGroup(store, self._rank, cluster.num_learners, cluster.timeout_s, nccl)


class EvaluatorActor:
    def setup(self, job: Job) -> Place:
        place = enter(job, threads=1)
        from rlpipe.runtime.evaluators import evaluator_for

        self._evaluator = evaluator_for(job)
        return place

    def start(self, request: EvaluationRequest) -> Evaluation | None:
        self._evaluator.start(request)
        return self.advance()

    def advance(self) -> Evaluation | None:
        return self._evaluator.advance(SLICE_S)

    def close(self) -> None:
        self._evaluator.close()
