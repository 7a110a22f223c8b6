"""Waiting for another process, with a time limit and with errors that name it."""

from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from rlpipe.core.errors import ConfigError, DivergedError, RunError


def result(ref: ray.ObjectRef, who: str, timeout: float) -> Any:
    try:
        return ray.get(ref, timeout=timeout)
    except GetTimeoutError:
        raise no_answer(who, timeout) from None
    except RayTaskError as error:
        cause = error.cause
        if isinstance(cause, RunError | ConfigError):
            raise (DivergedError if isinstance(cause, DivergedError) else RunError)(str(cause)) from error
        raise RunError(f"{who} raised {type(cause).__name__}: {cause}") from error
    except RayError as error:
        raise RunError(f"{who} died: it crashed, was killed, or ran out of memory") from error


def no_answer(who: str, timeout: float) -> RunError:
    return RunError(f"{who} gave no answer for {timeout:g} s.\nIf it is only slow, raise cluster.timeout_s.")
