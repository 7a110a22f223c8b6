"""Waiting for another process, with a time limit and with errors that name it."""

import time
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from rlpipe.core.config import ClusterConfig
from rlpipe.core.errors import ConfigError, RunError, WorkerLost

_START_UP_S_PER_PROCESS = 10  # processes that share a core import torch in turn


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
        fault.add_note(str(error))  # unlike a cause, a note survives the way to the trial
        raise fault from None
    except RayError as error:
        raise WorkerLost(f"{who} died: it crashed, was killed, or ran out of memory") from error


def results(refs: list[ray.ObjectRef], who: str, timeout: float) -> list[Any]:
    """Raises the first fault to arrive, since the others may be waiting for the worker that had it."""
    answers, waiting, deadline = {}, refs, time.monotonic() + timeout
    while waiting:
        ready, waiting = ray.wait(waiting, timeout=max(0, deadline - time.monotonic()))
        if not ready:
            raise no_answer(who, timeout)
        answers[ready[0]] = result(ready[0], who, timeout)
    return [answers[ref] for ref in refs]


def no_answer(who: str, timeout: float) -> WorkerLost:
    return WorkerLost(f"{who} gave no answer for {timeout:g} s.\nIf it is only slow, raise cluster.timeout_s.")


def start_up_s(cluster: ClusterConfig) -> float:
    """How long a new worker may take to be ready."""
    if cluster.address:
        return cluster.timeout_s + cluster.placement_timeout_s
    return cluster.timeout_s + _START_UP_S_PER_PROCESS * cluster.num_processes
