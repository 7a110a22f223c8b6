"""Names given to Ray Tune's `register_env`, as Gymnasium registrations. Importing this loads no Ray."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration

from rlpipe.compat.ray_names import env_creator
from rlpipe.sources.gym import adopted_id, import_registering
from rlpipe.spec.env_config import EnvConfig


class _Context(dict[str, Any]):
    """`env.kwargs`, with the attributes of RLlib's EnvContext. Importing that would cost each worker seconds."""

    worker_index = vector_index = num_workers = 0
    remote = recreated_worker = False


def adopt(config: EnvConfig) -> None:
    """If `env.id` was registered with Tune, register it with Gymnasium too, so that it reaches workers like any id."""
    module, _, name = (config.id or "").rpartition(":")
    if module:
        with contextlib.suppress(Exception):  # any error is reported later, when the environment is made
            import_registering(config.id or "")
    if creator := env_creator(name):
        gymnasium.registry[adopted_id(name)] = Registration(adopted_id(name), functools.partial(_create, creator))


def _create(
    creator: Callable[[_Context], gymnasium.Env], /, worker_index: int = 0, vector_index: int = 0, **kwargs: Any
) -> gymnasium.Env:
    context = _Context(kwargs)
    context.worker_index, context.vector_index = worker_index, vector_index
    return creator(context)
