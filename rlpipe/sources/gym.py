"""Environments from Gymnasium's registry, MinAtar's among them."""

import contextlib
import functools
import importlib
import inspect
import pickle
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv, VectorWrapper

from rlpipe.sources.faults import creating
from rlpipe.sources.info import Tidy
from rlpipe.sources.restarts import Restarting
from rlpipe.sources.singles import Singles
from rlpipe.sources.spaces import check_sizes, declared
from rlpipe.sources.threaded import ThreadedVectorEnv
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, describe, suggest
from rlpipe.spec.pickling import dumps
from rlpipe.spec.targets import as_target, import_target

_MINATAR_GAMES = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")


@dataclass(frozen=True)
class Place:
    """Where an environment runs. Its constructor is told as much of this as it has parameters for."""

    worker_index: int = 0
    seed: int = 0
    renders: bool = False


def make_gym(config: EnvConfig, count: int, place: Place) -> VectorEnv:
    """Make the user's own batched simulator, an id's native vector environment, or else a vector of single copies."""
    if not config.target and (native := _native(config, count, place)):
        return native
    create, creator = creator_of(config)
    if _takes_count(creator):
        create = functools.partial(_with, create, config, count)
    make = maker_of(config, create, creator, place)
    # We can tell whether the environment is batched only by making one. With `env.threaded` it is never batched, and
    # each copy must be made on its own thread.
    if isinstance(first := None if config.threaded else make(0), VectorEnv):
        return first

    def make_single(index: int) -> gymnasium.Env:
        return _single(make(index), config)

    def make_copy(index: int) -> Tidy:
        ready = None if index or first is None else _single(first, config)
        restarting = Restarting(functools.partial(make_single, index), config.max_restarts, config.reset_options, ready)
        tidy = Tidy(restarting, config)
        try:
            spaces = (declared(restarting.env, name, config.name) for name in ("observation_space", "action_space"))
            check_sizes(*spaces)  # before their bounds are compared
        except ConfigError:
            tidy.close()
            raise
        return tidy

    makers = [functools.partial(make_copy, index) for index in range(count)]
    return ThreadedVectorEnv(makers) if config.threaded else Singles(makers)


def copies_in(env: VectorEnv) -> list[Tidy]:
    """The single copies in a vector that `make_gym` has built. A batched simulator has none."""
    return [each if isinstance(each, Tidy) else each.env for each in env.envs] if isinstance(env, Singles) else []


def is_envpool(value: Any) -> bool:
    """Whether it is one of EnvPool's functions, or a simulator that one has made."""
    kinds = type(value.unwrapped).__mro__ if isinstance(value, VectorEnv) else [value]
    return any((getattr(kind, "__module__", None) or "").startswith("envpool.") for kind in kinds)


def creator_of(config: EnvConfig) -> tuple[Callable[..., Any], Any]:
    """The function that makes a copy, and the class or function whose signature shows which arguments it accepts."""
    if config.target:
        return (target := import_target("env._target_", config.target)), target
    registration = _find(config)
    return functools.partial(gymnasium.make, registration, disable_env_checker=True), _loaded(registration.entry_point)


def maker_of(config: EnvConfig, create: Callable[..., Any], creator: Any, place: Place) -> Callable[[int], Any]:
    """A function from a copy's index to that copy, made with `env.kwargs` and put in the user's wrappers."""
    asked_for, wrappers = _parameters(creator), _wrappers(config)
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in asked_for.values())
    forced = {"render_mode": "rgb_array"} if place.renders and (takes_any or "render_mode" in asked_for) else {}
    if is_envpool(creator):  # it ignores the seed of a reset, so all runners would otherwise play the same episodes
        forced["seed"] = (place.seed + config.kwargs.get("seed", 0)) % 2**30

    def make(vector_index: int) -> Any:
        told = {"worker_index": place.worker_index, "vector_index": vector_index}
        told = {name: index for name, index in told.items() if name in asked_for}
        env = create(**told | _own_copy(config.kwargs) | forced)
        for wrapper, options in wrappers:
            if isinstance(env, VectorEnv) and isinstance(wrapper, type) and issubclass(wrapper, gymnasium.Wrapper):
                raise ConfigError(
                    f"{config.name} is a batched simulator, and {wrapper.__name__} wraps a single environment.\n"
                    "Use a vector wrapper, such as those of gymnasium.wrappers.vector."
                )
            env = wrapper(env, **_own_copy(options))
        return env

    return make


def is_told_count(config: EnvConfig) -> bool:
    """Whether the user's code makes a batched simulator with as many copies as it is asked for."""
    if config.kind != "gym":
        return False
    with creating(config.name):
        creator = creator_of(config)[1] if config.target else None
        if "num_envs" in config.kwargs and not is_envpool(creator):
            return False
        return _takes_count(creator) if config.target else _find(config).entry_point is None


def loses_batching(config: EnvConfig) -> bool:
    """Whether an id has a native vector environment that the run cannot use because of `env.wrappers`."""
    is_wrapped_id = config.kind == "gym" and config.id and config.wrappers
    return bool(is_wrapped_id and _has_native(_find(config)) and not _wraps_batches(config))


def _single(env: Any, config: EnvConfig) -> gymnasium.Env:
    if not isinstance(env, gymnasium.Env) or isinstance(env, VectorEnv):
        cure = " For PettingZoo's, add env=pettingzoo." if hasattr(env, "possible_agents") else ""
        expected = "gymnasium.Env" if config.threaded else "gymnasium.Env or a gymnasium.vector.VectorEnv"
        raise ConfigError(f"{config.name} and its wrappers gave a {type(env).__name__}.\nExpected a {expected}.{cure}")
    return env


def _with(create: Callable[..., Any], config: EnvConfig, count: int, **arguments: Any) -> Any:
    """Call `create` with `num_envs=count`, unless the user has set `num_envs`. EnvPool always gets `count`."""
    if "num_envs" in arguments and not is_envpool(create):
        return create(**arguments)
    env = create(**arguments | {"num_envs": count})
    if isinstance(env, VectorEnv) and (made := getattr(env, "num_envs", count)) != count:
        env.close()
        raise ConfigError(
            f"{config.name} was asked for num_envs={count}, and made {made} copies.\n"
            "Make as many as it is asked for, or fix the argument with +env.kwargs.num_envs=N."
        )
    return env


def _takes_count(creator: Any) -> bool:
    if isinstance(creator, type) and not issubclass(creator, VectorEnv):
        return False
    return is_envpool(creator) or "num_envs" in _parameters(creator)


def _own_copy(value: Any) -> Any:
    """Copy the dicts and lists in a value, since a constructor may change them. Other objects are not copied."""
    if type(value) is dict:
        return {key: _own_copy(item) for key, item in value.items()}
    return [_own_copy(item) for item in value] if type(value) is list else value


def _wrappers(config: EnvConfig) -> list[tuple[Any, dict[str, Any]]]:
    entries = [{"_target_": entry} if isinstance(entry, str) else dict(entry) for entry in config.wrappers]
    return [(import_target("env.wrappers", as_target(entry.pop("_target_", None))), entry) for entry in entries]


def _wraps_batches(config: EnvConfig) -> bool:
    return any(isinstance(kind, type) and issubclass(kind, VectorWrapper) for kind, _ in _wrappers(config))


def _parameters(creator: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(creator).parameters
    except (TypeError, ValueError):  # a compiled class may have no signature
        return {}


def _loaded(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _has_native(registration: Registration) -> bool:
    """Whether an id has a native vector environment that we can use.

    ALE's does not count, because it clips rewards, and its observations differ from those of its single environment.
    """
    creator = registration.vector_entry_point
    return bool(creator) and not registration.additional_wrappers and "ale_py" not in str(creator)


def _native(config: EnvConfig, count: int, place: Place) -> VectorEnv | None:
    """Make an id's native vector environment, or return None if it has none or the run needs single copies.

    A native one is many times faster, but may not support the run's wrappers, masks, rendering or arguments.
    """
    if not _has_native(registration := _find(config)):
        return None
    creator = _loaded(registration.vector_entry_point)

    def create(num_envs: int, **arguments: Any) -> VectorEnv:
        with warnings.catch_warnings(action="ignore"):
            return gymnasium.make_vec(registration, num_envs, "vector_entry_point", **arguments)

    make = maker_of(config, functools.partial(_with, create, config, count), creator, place)
    if registration.entry_point is None or _wraps_batches(config):
        return make(0)
    if config.wrappers or config.action_mask in ("info", "method") or place.renders:
        return None
    with contextlib.suppress(TypeError):
        # We check the arguments first, since a half-built vector environment prints a traceback when it is collected.
        inspect.signature(creator).bind_partial(**config.kwargs)
        return make(0)
    return None


def adopted_id(name: str) -> str:
    """The Gymnasium id under which we register a name from Ray Tune's registry.

    It has its own namespace, since the name's creator may itself call `gymnasium.make` with that name.
    """
    return "register_env/" + re.sub(r"[^\w.-]", "_", name)


def export_registration(*configs: EnvConfig) -> bytes | None:
    """Pickle the registrations of these environments for the workers.

    They may exist only in this process, if the caller's script made them or they were adopted from Ray Tune's registry.
    """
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
