"""Opens the source that an `env` config describes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from rlpipe.sources.base import Source
from rlpipe.sources.batched import Batched
from rlpipe.sources.faults import InterfaceError, creating
from rlpipe.sources.games import Games
from rlpipe.sources.gym import Place, copies_in, creator_of, make_gym
from rlpipe.sources.reading import Reader
from rlpipe.sources.spaces import declared, describe_spaces, with_mask_declared
from rlpipe.sources.vector import Vector, close
from rlpipe.sources.wrappers import frame_stack_of
from rlpipe.sources.zoo import creator_of as game_creator_of
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.spaces import EnvSpec


def open_source(
    config: EnvConfig,
    count: int,
    worker_index: int = 0,
    seed: int = 0,
    evaluates: bool = False,
    renders: bool = False,
    keeps_raw: bool = False,
) -> Source:
    """Open `count` copies of an environment, unless it is a batched simulator with a fixed number of copies.

    Args:
        config: The environment's settings.
        count: How many copies are wanted.
        worker_index: The runner's number, counted from 1, or 0 for an evaluation.
        seed: The seed for a simulator that takes one when it is made, rather than at a reset.
        evaluates: Whether some copies will often pause while others play. Atari games must then be made separately.
        renders: Whether `picture` will be called.
        keeps_raw: Whether turns carry the observations as the environment gave them.
    """
    place = Place(worker_index, seed, renders)
    if config.is_game:
        return Games(config, count, place, keeps_raw)
    with creating(config.name):
        env = _make(config, count, place, evaluates)
    try:
        spaces = _spaces_of(env, config)
        spec = _describe(env, spaces, config)
        reader = Reader(config, spec, spaces[0], keeps_raw)
        if config.action_bounds:  # these may be wider than the environment's own bounds
            own: Any = spaces[1]
            reader.decode = lambda action: np.clip(spec.actions.decode(action), own.low, own.high)
        vector = Vector(env, config.name, reader, config.reset_options, config.action_mask == "method")
    except (ConfigError, InterfaceError):
        close(env)
        raise
    for copy in vector.copies:
        copy.expect_mask(spec.actions)
    source = Batched(vector, spec, config.info_keys, config.final_info_keys)
    source.spaces = {SOLE: spaces}
    return source


def import_code(config: EnvConfig) -> None:
    """Import the modules that make the environment."""
    if config.kind != "atari":
        (game_creator_of if config.is_game else creator_of)(config)


def side_by_side(make: Callable[[], Any], count: int) -> VectorEnv:
    """The batched simulator that `make` returns, or else a vector of `count` copies that reset only on request."""
    if isinstance(first := make(), VectorEnv):
        return first
    return SyncVectorEnv([lambda: first, *[make] * (count - 1)], autoreset_mode=AutoresetMode.DISABLED)


def _make(config: EnvConfig, count: int, place: Place, evaluates: bool) -> VectorEnv:
    if config.kind != "atari":
        return make_gym(config, count, place)
    from rlpipe.sources.atari import FilmedGame, SeparateGames, make_atari

    if place.renders:
        return FilmedGame(config)
    return SeparateGames(config, count) if evaluates else make_atari(config, count)


def _spaces_of(env: Any, config: EnvConfig) -> tuple[Space, Space]:
    if not hasattr(env, "num_envs"):
        raise ConfigError(f"the batched simulator {config.name} has no num_envs.\nSet it in its constructor.")
    seen, actions = (declared(env, f"single_{kind}_space", config.name) for kind in ("observation", "action"))
    return with_mask_declared(seen, actions, config.mask_beside), actions


def _describe(env: Any, spaces: tuple[Space, Space], config: EnvConfig) -> EnvSpec:
    stack = frame_stack_of(copies[0].env.env) if (copies := copies_in(env)) else None
    spec = describe_spaces(*spaces, config, stack)
    if config.kind != "atari":
        return spec
    (frames,) = spec.parts
    stacked = frames.model_copy(update={"channels_first": True, "stack": frames.source_shape[0]})
    return spec.model_copy(update={"parts": (stacked,)})
