"""Environments from Gymnasium's registry, MinAtar's among them."""

import contextlib
import functools
import importlib
import inspect
import pickle
import re
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from rlpipe.core.config import EnvConfig
from rlpipe.core.errors import ConfigError, describe, suggest
from rlpipe.core.targets import as_target, import_target
from rlpipe.envs.restarts import Restarting

_MINATAR_GAMES = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")


def make_gym(config: EnvConfig, num_envs: int) -> VectorEnv:
    if not (config.target or config.wrappers) and (native := _native(config, num_envs)):
        return native
    make = single_maker(config)
    return gymnasium.vector.SyncVectorEnv([lambda: Restarting(make, config.max_restarts)] * num_envs)


def single_maker(config: EnvConfig) -> Callable[..., gymnasium.Env]:
    """Makes one copy, in the user's wrappers. It takes further keyword arguments for the environment."""
    if config.target:
        create = import_target("env._target_", config.target)
    else:
        create = functools.partial(gymnasium.make, _find(config), disable_env_checker=True)
    wrappers = []
    for entry in config.wrappers:
        options = {"_target_": entry} if isinstance(entry, str) else dict(entry)
        wrapper = import_target("env.wrappers", as_target(options.pop("_target_", None)))
        wrappers.append(functools.partial(wrapper, **options))

    def make(**more: Any) -> gymnasium.Env:
        env = create(**config.kwargs | more)
        for wrapper in wrappers:
            env = wrapper(env)
        if not isinstance(env, gymnasium.Env):
            raise ConfigError(f"{config.name} and its wrappers gave a {type(env).__name__}.\nExpected a gymnasium.Env.")
        return env

    return make


def _native(config: EnvConfig, num_envs: int) -> VectorEnv | None:
    """A native vector environment is many times faster, but may lack an argument or reset another way."""
    registration = _find(config)
    creator = registration.vector_entry_point
    # ALE's vector environment clips rewards, and has other observations than its single one.
    if creator and not registration.additional_wrappers and "ale_py" not in str(creator):
        with contextlib.suppress(TypeError), warnings.catch_warnings(action="ignore"):
            # Checked first, since a half-built vector environment prints a traceback when it is collected.
            inspect.signature(creator if callable(creator) else load_env_creator(creator)).bind_partial(**config.kwargs)
            native = gymnasium.make_vec(registration, num_envs, "vector_entry_point", **config.kwargs)
            if native.metadata.get("autoreset_mode") == AutoresetMode.NEXT_STEP:
                return native
            native.close()
    return None


def adopted_id(name: str) -> str:
    """The id of a name from Ray Tune's registry. It stands apart, since its creator may make the id of that name."""
    return "register_env/" + re.sub(r"[^\w.-]", "_", name)


def export_registration(config: EnvConfig) -> bytes | None:
    """The registration of a plain id, which the caller's own script may have made, or of an adopted name."""
    if config.kind != "gym" or config.id is None:
        return None
    found = gymnasium.registry.get(adopted_id(config.id.rpartition(":")[2])) or gymnasium.registry.get(config.id)
    return cloudpickle.dumps(found) if found else None


def import_registration(exported: bytes | None) -> None:
    if exported:
        registration = pickle.loads(exported)
        gymnasium.registry[registration.id] = registration


def _find(config: EnvConfig) -> Registration:
    module, _, env_id = (config.id or _minatar_id(config.game or "")).rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ConfigError(
                f"env.id={config.id} needs the module {module}, and importing it raised {describe(error)}.\n"
                "Keep the module in the working directory, or install it."
            ) from error
    if adopted_id(env_id) in gymnasium.registry:
        return gymnasium.registry[adopted_id(env_id)]
    if env_id not in gymnasium.registry:
        _register_family(env_id)
    if env_id in gymnasium.registry:
        return gymnasium.registry[env_id]
    versions = [spec for name, spec in gymnasium.registry.items() if name.rpartition("-v")[0] == env_id]
    if versions:
        return max(versions, key=lambda spec: spec.version or 0)
    nearest = suggest(env_id, gymnasium.registry, "For an environment of your own, write env.id=module:Id.")
    raise ConfigError(f"unknown environment {env_id}.\n{nearest}")


def _minatar_id(game: str) -> str:
    if game not in _MINATAR_GAMES:
        raise ConfigError(f"unknown MinAtar game {game}.\n{suggest(game, _MINATAR_GAMES)}")
    return f"MinAtar/{game.title().replace('_', '')}-v0"


def _register_family(env_id: str) -> None:
    """Import the package that registers ids like this one."""
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        importlib.import_module("ale_py")
    elif env_id.startswith("popgym-"):
        _import_extra("popgym", "bench")
    elif env_id.startswith("MinAtar/") and "MinAtar/Breakout-v0" not in gymnasium.registry:
        _import_extra("minatar.gym", "minatar").register_envs()


def _import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ConfigError(
            f"this environment needs the {package} package, from rlpipe's `{extra}` extra.\nRun: pip install {package}"
        ) from error
