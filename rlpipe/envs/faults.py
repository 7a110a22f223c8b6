"""Words an environment's faults for the user, whether it has one agent or several."""

import contextlib
from collections.abc import Iterator

import gymnasium
import numpy as np

from rlpipe.core.errors import ConfigError, RunError, describe
from rlpipe.core.spec import EnvSpec, Observation

_BAD_ARGUMENTS = (TypeError, ValueError, KeyError, AssertionError, ImportError, gymnasium.error.Error)


@contextlib.contextmanager
def creating(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except _BAD_ARGUMENTS as error:
        cause = str(error).partition(" was raised from the environment creator")[0]
        raise ConfigError(
            f"the environment {name} could not be created: {type(error).__name__}: {cause}\n"
            "Check env.kwargs and the packages that it needs."
        ) from error
    except (Exception, SystemExit) as error:
        raise RunError(f"the environment {name} could not be created: {describe(error)}") from error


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
