"""Calls actors with time limits, turns their failures into errors that name them, and decides when to replace them."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from rlpipe.runtime.ray.nodes import Address
from rlpipe.sources.hangs import CALL, CLOSE, EnvCall, Hung, call_among
from rlpipe.spec import resources
from rlpipe.spec.config import ClusterConfig
from rlpipe.spec.errors import ConfigError, RunError, WorkerLost
from rlpipe.spec.metrics import Tally

START_UP_S_PER_PROCESS = 10  # processes that share a core import torch in turn


class Silence(WorkerLost):
    """A worker gave no answer in time."""

    call: EnvCall | None = None  # the call into an environment that it was in, if that is known


class Supervised:
    """An actor whose answers are taken in the order of the calls.

    A call's time limit starts to run when it becomes the oldest pending call.
    """

    timeout_setting = "cluster.timeout_s"

    def __init__(self, who: str, actor: Any, timeout_s: float) -> None:
        self.who, self.timeout_s = who, timeout_s
        self._take_on(actor)
        self.pending: deque[tuple[ray.ObjectRef, float]] = deque()  # each with the seconds that it may take
        self.waiting_since = 0.0

    @property
    def deadline(self) -> float:
        return self.waiting_since + self.pending[0][1]

    def ask(self, method: str, *arguments: Any, patience: float | None = None) -> None:
        if not self.pending:
            self.waiting_since = time.monotonic()
        self.pending.append((getattr(self.actor, method).remote(*arguments), patience or self.timeout_s))

    def take(self) -> Any:
        """Wait for the oldest call's answer. Raise WorkerLost if the actor died or froze, and RunError if it raised."""
        timeout = _seconds_until(self.deadline)
        ref, patience = self.pending.popleft()
        if not ray.wait([ref], timeout=timeout)[0]:
            raise self._silence(patience)
        self.waiting_since = time.monotonic()
        return self._read(ref)

    def env_call(self) -> EnvCall | None:
        """The call into an environment that the actor is in right now."""
        try:
            address = ray.get(self._address, timeout=0)
        except RayError:  # it has not started
            return None
        return call_among(address.stacks())

    def _take_on(self, actor: Any) -> None:
        self.actor, self._address = actor, Address.ask(actor)

    def _read(self, ref: ray.ObjectRef) -> Any:
        return result(ref, self.who, self.timeout_s)

    def _silence(self, patience: float) -> RunError:
        return no_answer(self.who, patience, self.env_call(), self.timeout_setting)


class Restartable(Supervised):
    """An actor that is replaced when it is lost.

    The run fails instead if the actor is lost more than `cluster.max_restarts` times in a row without doing any work.
    """

    no_work: str  # ends the sentence "It was started 4 times in a row, and ..."

    def __init__(self, who: str, cluster: ClusterConfig, spawn: Callable[[], Any]) -> None:
        super().__init__(who, spawn(), cluster.timeout_s)
        self._cluster, self._spawn = cluster, spawn
        self.place: dict[str, int | str] | None = None  # its pid and node, once it is set up
        self.has_worked = False
        self._idle_losses = 0
        self._is_first = True
        self._set_up()

    def restart(self, error: RunError, tally: Tally) -> None:
        if not isinstance(error, WorkerLost):  # the user's code raised, and would again
            raise error
        call = error.call if isinstance(error, Silence) else None
        # A replacement would hang again in the same `call_envs`, or in a set-up that has never succeeded.
        if call and (call.kind == CALL or (self._is_first and not self.place)):
            raise RunError(str(error)) from error
        self._idle_losses = 0 if self.has_worked else self._idle_losses + 1
        if self._idle_losses > self._cluster.max_restarts:
            raise RunError(
                f"{error}\nIt was started {self._idle_losses} times in a row, and {self.no_work}; "
                "see cluster.max_restarts."
            ) from error
        tally.warn(f"{str(error).splitlines()[0].rstrip('.')}; replacing it")
        ray.kill(self.actor)
        self.pending.clear()
        self._take_on(self._spawn())
        self.place, self.has_worked, self._is_first = None, False, False
        self._set_up()

    def roster(self, role: str, index: int = 0) -> list[dict[str, int | str]]:
        return [{"role": role, "index": index, **self.place}] if self.place else []

    def _set_up(self) -> None:
        """Make a new actor's first calls."""
        raise NotImplementedError


S = TypeVar("S", bound=Supervised)


def due(workers: Sequence[S], timeout: float = math.inf) -> list[S]:
    """Return the workers whose `take` will not block, because they have answered or run out of time.

    If there is none yet, wait up to `timeout` for the first.
    """
    busy = {worker.pending[0][0]: worker for worker in workers if worker.pending}
    if not busy:
        return []
    end = min(time.monotonic() + timeout, *(worker.deadline for worker in busy.values()))
    ready, _ = ray.wait(list(busy), timeout=_seconds_until(end))
    if ready and len(busy) > 1:  # Ray returns any one ready result, which could starve a worker
        ready, _ = ray.wait(list(busy), num_returns=len(busy), timeout=0)
    now = time.monotonic() if ready else max(end, time.monotonic())
    return [worker for ref, worker in busy.items() if ref in ready or worker.deadline <= now]


def take_all(workers: Sequence[Supervised]) -> list[Any]:
    """Take one answer from each worker.

    The first error to arrive is raised at once, since the other workers may be waiting for the one that failed.
    """
    answers, waiting = {}, list(workers)
    try:
        while waiting:
            waiting.remove(worker := due(waiting)[0])
            answers[worker] = worker.take()
    finally:
        for worker in waiting:  # drop their calls too, so that all workers are at the same call again
            worker.pending.popleft()
    return [answers[worker] for worker in workers]


def end(closing: Sequence[Supervised], others: Sequence[Supervised] = (), timeout: float = 2) -> None:
    """Ask the `closing` workers to close, wait up to `timeout` for them, and then kill both them and `others`.

    A worker that is still inside an environment's `close` by then gets its whole time limit. Raises `Hung` if that runs
    out.
    """
    start, asked = time.monotonic(), {worker.actor.close.remote(): worker for worker in closing}
    try:
        for ref in ray.wait(list(asked), num_returns=len(asked), timeout=timeout)[1]:
            worker = asked[ref]
            if _has_answered(ref, 0) or not (call := worker.env_call()) or call.kind != CLOSE:
                continue
            if not _has_answered(ref, start + worker.timeout_s):
                raise Hung(str(no_answer(worker.who, worker.timeout_s, call, worker.timeout_setting)))
    finally:
        for worker in (*closing, *others):
            ray.kill(worker.actor)


def _has_answered(ref: ray.ObjectRef, deadline: float) -> bool:
    return bool(ray.wait([ref], timeout=_seconds_until(deadline))[0])


def result(ref: ray.ObjectRef, who: str, timeout: float) -> Any:
    try:
        return ray.get(ref, timeout=timeout)
    except GetTimeoutError:
        raise no_answer(who, timeout) from None
    except RayTaskError as error:
        cause = error.cause
        if isinstance(cause, RunError | ConfigError):
            fault = (type(cause) if isinstance(cause, RunError) else RunError)(str(cause))
        else:
            fault = RunError(f"{who} raised {type(cause).__name__}: {cause}")
        fault.add_note(str(error))  # unlike a cause, a note survives being pickled and sent to the trial
        raise fault from None
    except RayError as error:
        raise WorkerLost(f"{who} died: it crashed, was killed, or ran out of memory") from error


def no_answer(who: str, timeout: float, call: EnvCall | None = None, setting: str = "cluster.timeout_s") -> Silence:
    where, stack = (f", in the environment's {call.name} ({call.place})", f"\n{call.traceback}") if call else ("", "")
    silence = Silence(f"{who} gave no answer for {timeout:g} s{where}.\nIf it is only slow, raise {setting}.{stack}")
    silence.call = call
    return silence


def start_up_s(cluster: ClusterConfig) -> float:
    """How long a new worker may take to be ready."""
    if cluster.address:
        return cluster.timeout_s + cluster.placement_timeout_s
    return cluster.timeout_s + START_UP_S_PER_PROCESS * resources.num_processes(cluster)


def _seconds_until(moment: float) -> float | None:
    return None if moment == math.inf else max(0, moment - time.monotonic())
