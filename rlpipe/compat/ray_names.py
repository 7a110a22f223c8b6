"""Information that Ray and Tune have no public API for. Importing this module does not import Ray."""

import pickle
import sys
from collections.abc import Callable
from typing import Any

# Tune moves its registered environments into the first Ray instance that starts, and loses them when that instance
# ends. So we keep a copy.
_pickled_creators: dict[str, bytes] = {}


def running_cluster() -> str:
    """The address that `ray.init("auto")` would join, or "". Ray itself finds out only by trying for many minutes."""
    from ray._private import services, utils

    return utils.read_ray_address() or min(services.find_gcs_addresses(), default="")


def actor_of(trial: Any) -> Any | None:
    """A running trial's actor. Tune's own ways to stop a trial wait for its answer, which a frozen one never gives."""
    return getattr(getattr(trial, "temporary_state", None), "ray_actor", None)


def experiment_name(trainable: Any) -> str:
    """The name of a trainable's Tune experiment. The public API gives only the trial's name."""
    return getattr(getattr(trainable, "_storage", None), "experiment_dir_name", "tune")


def env_creator(name: str) -> Callable[..., Any] | None:
    """What was given to Tune's `register_env` under `name`. Its registry has no public reader."""
    tune = sys.modules.get("ray.tune.registry")
    if tune is None:
        return None
    registry = tune._global_registry
    _pickled_creators.update(
        {key: value for (kind, key), value in registry._to_flush.items() if kind == tune.ENV_CREATOR}
    )
    if name and name.isascii() and registry.contains(tune.ENV_CREATOR, name):
        return registry.get(tune.ENV_CREATOR, name)
    return pickle.loads(_pickled_creators[name]) if name in _pickled_creators else None
