"""`cluster.inference=central` on Ray: a server next to each learner, and the client that its runners use."""

import asyncio
import dataclasses
import time
from typing import Any

import numpy as np

from rlpipe.runtime.ray.process import Place, enter
from rlpipe.runtime.ray.sources import Parcel
from rlpipe.runtime.ray.supervision import result, start_up_s
from rlpipe.spec import metrics
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.job import Job
from rlpipe.spec.turns import Cue, Question

SERVER = "an inference server"
_LONGEST_WAIT_S = 0.01


class ServerActor:
    """Batches the runners' requests for actions.

    A batch is run once every runner has a request in it, or once its first request has waited as long as the previous
    batch took to run, up to `_LONGEST_WAIT_S`.
    """

    def __init__(self) -> None:
        self._is_set_up = asyncio.Event()

    async def setup(self, job: Job) -> Place:
        place = enter(job, job.config.cluster.num_threads_per_learner)
        from rlpipe.acting.inference import InferenceServer

        self._server = InferenceServer(job)
        self._waiting: dict[int, tuple[Question, asyncio.Future[tuple[np.ndarray, int]]]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._wait_s = 0.0
        self._is_set_up.set()
        return place

    async def ping(self) -> None:
        """Do nothing. The answer shows that the server is neither dead nor frozen."""

    async def join(self, policy: str, index: int, restart_count: int, rank: np.ndarray) -> tuple[bool, bool]:
        await self._is_set_up.wait()
        self._answer()  # the runner that this one replaces may still have a pending request
        explorer = self._server.join(policy, index, restart_count, rank)
        return explorer.whole_stacks, explorer.has_memory

    async def load(self, parcel: Parcel, policy: str) -> int:
        if parcel.age > self._server.age:
            self._server.load(await parcel.weights)
        return self._server.version_of(policy)

    async def act(self, question: Question) -> tuple[np.ndarray, int]:
        """Return the actions, and the number of turns in the batch that computed them."""
        self._server.check(question)
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        self._waiting[question.index] = question, answer
        if len(self._waiting) == self._server.num_runners:
            self._answer()
        elif self._timer is None:
            self._timer = loop.call_later(self._wait_s, self._answer)
        return await answer

    async def postprocess(self, question: Question, rows: Arrays) -> dict[str, Any]:
        self._server.check(question)
        return self._server.postprocess(question, rows)

    def _answer(self) -> None:
        if self._timer:
            self._timer.cancel()
        batch, self._waiting, self._timer, start = list(self._waiting.values()), {}, None, time.perf_counter()
        if not batch:
            return
        try:
            actions = self._server.act([question for question, _ in batch])
        except Exception as error:
            for _, answer in batch:
                answer.set_exception(error)
            return
        size = sum(map(len, actions))
        for (_, answer), action in zip(batch, actions, strict=True):
            answer.set_result((action, size))
        self._wait_s = min(_LONGEST_WAIT_S, time.perf_counter() - start)


class RemoteExplorer:
    """A runner's proxy for its explorer in the inference server. It does not need torch."""

    def __init__(self, server: Any, job: Job, policy: str, index: int, restart_count: int, rank: np.ndarray) -> None:
        self._server, self._policy, self._index, self._restart_count = server, policy, index, restart_count
        self._parts, self._timeout = job.specs[policy].parts, job.config.cluster.timeout_s
        self._sizes: list[int] = []
        self.whole_stacks, self.has_memory = self._call(
            "join", policy, index, restart_count, rank, patience=start_up_s(job.config.cluster)
        )

    def load(self, weights: Parcel) -> int:
        return self._call("load", weights, self._policy)

    def act(self, cue: Cue) -> np.ndarray:
        action, size = self._call("act", self._question(cue))
        self._sizes.append(size)
        return action

    def postprocess(self, rows: Arrays, cue: Cue | None, tally: metrics.Tally) -> dict[str, Any]:
        tally.add(metrics.INFERENCE_BATCH, sum(self._sizes), len(self._sizes))
        self._sizes.clear()
        return self._call("postprocess", self._question(cue), rows)

    def _question(self, cue: Cue | None) -> Question:
        if cue is not None:
            frames = {part.name: np.ascontiguousarray(part.newest(cue.obs[part.name])) for part in self._parts}
            cue = dataclasses.replace(cue, obs=frames)
        return Question(self._index, self._restart_count, self._policy, cue)

    def _call(self, method: str, *arguments: Any, patience: float | None = None) -> Any:
        return result(getattr(self._server, method).remote(*arguments), SERVER, patience or self._timeout)
