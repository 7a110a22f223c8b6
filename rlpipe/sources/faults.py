"""Words an environment's faults for the user, whether it has one agent or several."""

import contextlib
import traceback
from collections.abc import Iterator
from types import TracebackType

import gymnasium
import numpy as np

from rlpipe.spec.errors import ConfigError, RunError, describe, users_traceback
from rlpipe.spec.spaces import EnvSpec, Observation

_BAD_ARGUMENTS = (TypeError, ValueError, KeyError, AssertionError, ImportError, gymnasium.error.Error)


@contextlib.contextmanager
def creating(name: str) -> Iterator[None]:
    """Words an exception from an environment's module, constructor or wrappers, with its place and its traceback."""
    try:
        yield
    except ConfigError as error:
        if error.__cause__ is None:
            raise
        raise type(error)(with_traceback(str(error), error.__cause__)) from error.__cause__  # an import has failed
    except (Exception, SystemExit) as error:
        cause = as_first_raised(error)
        message = f"the environment {name} could not be created: {describe(cause)}"
        if isinstance(cause, _BAD_ARGUMENTS):
            cure = "Check env.kwargs and the packages that it needs."
            raise ConfigError(with_traceback(f"{message}\n{cure}", cause)) from cause
        raise RunError(with_traceback(message, cause)) from cause


def as_first_raised(error: BaseException) -> BaseException:
    """Gymnasium replaces a constructor's TypeError by one that lacks its traceback and quotes every argument."""
    if " was raised from the environment creator" not in str(error) or error.__context__ is None:
        return error
    first = as_first_raised(error.__context__)
    joined = first.__traceback__
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))[:-1]):  # both have the last frame
        joined = TracebackType(joined, frame, -1, line)
    return first.with_traceback(joined)


def with_traceback(message: str, error: BaseException) -> str:
    """Before a run there is no folder to hold an error.txt, so the message itself shows the traceback."""
    return f"{message}\n{users_traceback(error)}".rstrip()


class ObservationCheck:
    def __init__(self, name: str, spec: EnvSpec) -> None:
        self._name = name
        self._floats = [part.name for part in spec.parts if part.dtype.startswith("float")]
        self._ranges = {
            part.name: (np.array(part.shift), np.add(part.shift, part.sizes))
            for part in spec.parts
            if part.kind == "discrete"
        }

    def __call__(self, obs: Observation) -> None:
        for name in self._floats:
            if not np.isfinite(obs[name]).all():
                raise RunError(f"the environment {self._name} returned an observation ({name}) that is NaN or infinite")
        for name, (low, high) in self._ranges.items():
            if ((obs[name] < low) | (obs[name] >= high)).any():
                raise RunError(f"the environment {self._name} returned an observation ({name}) outside its space")
