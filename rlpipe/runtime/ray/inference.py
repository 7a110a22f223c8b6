"""`cluster.inference=central` on Ray: a server beside each learner, and its runners' end of it."""

import asyncio
import time
from typing import Any

import numpy as np

from rlpipe.runtime.ray.process import Place, enter
from rlpipe.runtime.ray.sources import Parcel
from rlpipe.runtime.ray.supervision import result, start_up_s
from rlpipe.spec import metrics
from rlpipe.spec.fragment import Arrays, Turn
from rlpipe.spec.job import Job
from rlpipe.spec.spaces import Observation

SERVER = "an inference server"
_LONGEST_WAIT_S = 0.01


class ServerActor:
    """A batch leaves when all runners are in it, or when its first has waited as long as the last batch took."""

    def __init__(self) -> None:
        self._is_set_up = asyncio.Event()

    async def setup(self, job: Job) -> Place:
        place = enter(job, job.config.cluster.num_threads_per_learner)
        from rlpipe.acting.inference import InferenceServer

        self._server = InferenceServer(job)
        self._waiting: dict[int, tuple[Turn, asyncio.Future[tuple[np.ndarray, int]]]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._wait_s = 0.0
        self._is_set_up.set()
        return place

    async def ping(self) -> None:
        """Answers if the server is neither dead nor frozen."""

    async def join(self, index: int, restart_count: int, rank: np.ndarray) -> tuple[bool, np.ndarray | None]:
        await self._is_set_up.wait()
        self._answer()  # its last life may still have a turn here
        explorer = self._server.join(index, restart_count, rank)
        return explorer.whole_stacks, explorer.epsilons

    async def load(self, parcel: Parcel) -> int:
        if parcel.age > self._server.age:
            self._server.load(await parcel.weights)
        return self._server.version

    async def act(self, turn: Turn) -> tuple[np.ndarray, int]:
        """The actions, and how many environments the batch held."""
        self._server.check(turn)
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        self._waiting[turn.index] = turn, answer
        if len(self._waiting) == self._server.num_runners:
            self._answer()
        elif self._timer is None:
            self._timer = loop.call_later(self._wait_s, self._answer)
        return await answer

    async def postprocess(self, turn: Turn, rows: Arrays) -> dict[str, Any]:
        self._server.check(turn)
        return self._server.postprocess(turn, rows)

    def _answer(self) -> None:
        if self._timer:
            self._timer.cancel()
        batch, self._waiting, self._timer, start = list(self._waiting.values()), {}, None, time.perf_counter()
        if not batch:
            return
        try:
            actions = self._server.act([turn for turn, _ in batch])
        except Exception as error:
            for _, answer in batch:
                answer.set_exception(error)
            return
        size = sum(map(len, actions))
        for (_, answer), action in zip(batch, actions, strict=True):
            answer.set_result((action, size))
        self._wait_s = min(_LONGEST_WAIT_S, time.perf_counter() - start)


class RemoteExplorer:
    """Stands for the explorer that a server keeps for this runner. It needs no torch."""

    def __init__(self, server: Any, job: Job, index: int, restart_count: int, rank: np.ndarray) -> None:
        self._server, self._index, self._restart_count = server, index, restart_count
        self._parts, self._timeout = job.spec.parts, job.config.cluster.timeout_s
        self._outcome: tuple[np.ndarray, np.ndarray] | None = None
        self._sizes: list[int] = []
        self.whole_stacks, self.epsilons = self._call(
            "join", index, restart_count, rank, patience=start_up_s(job.config.cluster)
        )

    def load(self, weights: Parcel) -> int:
        return self._call("load", weights)

    def act(self, obs: Observation) -> np.ndarray:
        action, size = self._call("act", self._turn(obs))
        self._sizes.append(size)
        return action

    def observe(self, reward: np.ndarray, final: np.ndarray) -> None:
        self._outcome = reward.copy(), final

    def postprocess(self, rows: Arrays, obs: Observation, tally: metrics.Tally) -> dict[str, Any]:
        tally.add(metrics.INFERENCE_BATCH, sum(self._sizes), len(self._sizes))
        self._sizes.clear()
        return self._call("postprocess", self._turn(obs), rows)

    def _turn(self, obs: Observation) -> Turn:
        frames = {part.name: np.ascontiguousarray(part.newest(obs[part.name])) for part in self._parts}
        return Turn(self._index, self._restart_count, frames, self._outcome)

    def _call(self, method: str, *arguments: Any, patience: float | None = None) -> Any:
        return result(getattr(self._server, method).remote(*arguments), SERVER, patience or self._timeout)
