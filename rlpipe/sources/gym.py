"""Environments from Gymnasium's registry, MinAtar's among them."""

import contextlib
import functools
import importlib
import inspect
import pickle
import re
import warnings
from collections.abc import Callable, Collection
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from rlpipe.sources.info import Tidy
from rlpipe.sources.restarts import Restarting
from rlpipe.sources.spaces import check_sizes
from rlpipe.sources.threaded import ThreadedVectorEnv
from rlpipe.spec.config import EnvConfig
from rlpipe.spec.errors import ConfigError, describe, suggest
from rlpipe.spec.pickling import dumps
from rlpipe.spec.targets import as_target, import_target

_MINATAR_GAMES = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")


def make_gym(config: EnvConfig, num_envs: int, worker_index: int = 0) -> VectorEnv:
    needs_copies = config.target or config.wrappers or config.action_mask in ("info", "method")
    if not needs_copies and (native := _native(config, num_envs)):
        return native
    make = single_maker(config)

    def make_copy(index: int) -> Tidy:
        copy = Tidy(Restarting(functools.partial(make, worker_index, index), config.max_restarts), config)
        try:
            check_sizes(copy.observation_space, copy.action_space)  # before Gymnasium allocates batches of them
        except ConfigError:
            copy.close()
            raise
        return copy

    makers = [functools.partial(make_copy, index) for index in range(num_envs)]
    return ThreadedVectorEnv(makers) if config.threaded else gymnasium.vector.SyncVectorEnv(makers)


def single_maker(config: EnvConfig) -> Callable[..., gymnasium.Env]:
    """Makes one copy, in the user's wrappers. It takes the copy's place, and further arguments for the environment."""
    if config.target:
        create = creator = import_target("env._target_", config.target)
    else:
        registration = _find(config)
        create, creator = (
            functools.partial(gymnasium.make, registration, disable_env_checker=True),
            registration.entry_point,
        )
        creator = load_env_creator(creator) if isinstance(creator, str) else creator
    make_any = maker_of(config, create, creator)

    def make(worker_index: int = 0, vector_index: int = 0, **more: Any) -> gymnasium.Env:
        env = make_any(worker_index, vector_index, **more)
        if not isinstance(env, gymnasium.Env):
            cure = " For PettingZoo's, add env=pettingzoo." if hasattr(env, "possible_agents") else ""
            raise ConfigError(
                f"{config.name} and its wrappers gave a {type(env).__name__}.\nExpected a gymnasium.Env.{cure}"
            )
        return env

    return make


def maker_of(config: EnvConfig, create: Callable[..., Any], creator: Any) -> Callable[..., Any]:
    """`create` with `env.kwargs` and the wrappers. It is told the copy's place if `creator` has parameters for that."""
    asked_for = _parameters(creator)
    wrappers = []
    for entry in config.wrappers:
        options = {"_target_": entry} if isinstance(entry, str) else dict(entry)
        wrapper = import_target("env.wrappers", as_target(options.pop("_target_", None)))
        wrappers.append(functools.partial(wrapper, **options))

    def make(worker_index: int, vector_index: int, **more: Any) -> Any:
        place = {"worker_index": worker_index, "vector_index": vector_index}
        env = create(**{name: index for name, index in place.items() if name in asked_for} | config.kwargs | more)
        for wrapper in wrappers:
            env = wrapper(env)
        return env

    return make


def _parameters(creator: Any) -> Collection[str]:
    try:
        return inspect.signature(creator).parameters
    except (TypeError, ValueError):  # a compiled class may have no signature
        return ()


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


def export_registration(*configs: EnvConfig) -> bytes | None:
    """The registrations of plain ids, which the caller's own script may have made, and of adopted names."""
    ids = {config.id for config in configs if config.kind == "gym" and config.id}
    found = [
        gymnasium.registry.get(adopted_id(name.rpartition(":")[2])) or gymnasium.registry.get(name) for name in ids
    ]
    return dumps([each for each in found if each]) if any(found) else None


def import_registration(exported: bytes | None) -> None:
    for registration in pickle.loads(exported) if exported else []:
        gymnasium.registry[registration.id] = registration


def import_registering(full_id: str) -> str:
    """Import the module of `module:Id`, and return the id."""
    module, _, env_id = full_id.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ConfigError(
                f"env.id={full_id} needs the module {module}, and importing it raised {describe(error)}.\n"
                "Keep the module in the working directory, or install it."
            ) from error
    return env_id


def _find(config: EnvConfig) -> Registration:
    env_id = import_registering(config.id or _minatar_id(config.game or ""))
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
    if env_id.startswith("CartPoleNoVelocity"):
        importlib.import_module("rlpipe.sources.cartpole")
    elif env_id.startswith(("MiniGrid-", "BabyAI-")):
        import_extra("minigrid", "minigrid")
    elif env_id.startswith("popgym-"):
        import_extra("popgym", "bench")
    elif env_id.startswith("MinAtar/") and "MinAtar/Breakout-v0" not in gymnasium.registry:
        import_extra("minatar.gym", "minatar").register_envs()
    else:
        importlib.import_module("ale_py")  # its ids, such as Pong-v4, have no prefix in common


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ConfigError(
            f"this environment needs the {package} package, from rlpipe's `{extra}` extra.\nRun: pip install {package}"
        ) from error
