"""From Gymnasium spaces to an `EnvSpec`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlpipe.core.errors import ConfigError
from rlpipe.core.spec import BoxActions, DiscreteActions, EnvSpec, ObsPart

_MOST_COMBINATIONS = 4096
_WIDEST_REAL_RANGE = 1e3  # wider bounds on floats usually stand for "unbounded"
_SMALLEST_GREY_IMAGE = 8

Path = tuple[int | str, ...]


def describe_spaces(observation_space: Space, action_space: Space) -> EnvSpec:
    parts = tuple(_parts(observation_space, ()))
    if not parts:
        raise ConfigError(f"the observation space {observation_space} is empty.\nGive it at least one entry.")
    return EnvSpec(parts=parts, actions=_actions(action_space))


def _parts(space: Space, path: Path) -> Iterator[ObsPart]:
    if isinstance(space, spaces.Dict):
        for key, child in space.items():
            yield from _parts(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space):
            yield from _parts(child, (*path, index))
    else:
        name = "/".join(["obs", *map(str, path)])
        yield ObsPart(name=name, path=path, source_shape=space.shape or (), **_leaf(space))


def _leaf(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes, starts = _choices(space)
        return {"kind": "discrete", "dtype": "int64", "sizes": sizes, "shift": starts}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "vector", "dtype": "uint8"}
    if not isinstance(space, spaces.Box):
        raise ConfigError(
            f"observations of type {type(space).__name__} are not supported.\n"
            "Wrap the environment to give Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict observations."
        )
    small = space.dtype in (np.uint8, np.bool_)
    low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
    shape = space.shape
    if len(shape) == 3 or (len(shape) == 2 and small and min(shape) >= _SMALLEST_GREY_IMAGE):
        leaf = {"kind": "image", "channels_first": len(shape) == 3 and _channels_first(shape)}
        low, high = low.min(keepdims=True), high.max(keepdims=True)
    else:
        leaf = {"kind": "vector"}
    with np.errstate(invalid="ignore", over="ignore"):
        span = high - low
        # Values in [0, 1] stay as they are, which keeps sparse grids and one-hot vectors sparse.
        scaled = (span > 0) & (span <= _WIDEST_REAL_RANGE) & ~((low == 0) & (high == 1))
        shift = np.where(scaled, low + span / 2, 0.0)
        scale = 2 / np.where(scaled, span, 2.0)
    return leaf | {"dtype": "uint8" if small else "float32", "shift": shift.tolist(), "scale": scale.tolist()}


def _channels_first(shape: tuple[int, ...]) -> bool:
    """Two equal neighbours are the sides; failing that, the shorter end holds the channels."""
    if shape[0] == shape[1] or shape[1] == shape[2]:
        return shape[0] != shape[1]
    return shape[0] < shape[2]


def _choices(space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) -> tuple[list[int], list[int]]:
    """The number of values and the first value of each entry."""
    if isinstance(space, spaces.MultiBinary):
        count = int(np.prod(space.shape))
        return [2] * count, [0] * count
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(sizes).tolist(), np.ravel(space.start).tolist()


def _actions(space: Space) -> DiscreteActions | BoxActions:
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        low, high = tuple(space.low.ravel().tolist()), tuple(space.high.ravel().tolist())
        return BoxActions(low=low, high=high, shape=space.shape, dtype=str(space.dtype))
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise ConfigError(
            f"the action space {space} is not supported.\n"
            "Wrap the environment to take Discrete, MultiDiscrete, MultiBinary or Box actions of floats."
        )
    sizes, starts = _choices(space)
    actions = DiscreteActions(sizes=tuple(sizes), starts=tuple(starts), shape=space.shape or (), dtype=str(space.dtype))
    if actions.shape and actions.n > _MOST_COMBINATIONS:
        raise ConfigError(
            f"the action space {space} has {actions.n:,} combinations, and the network needs an output for each.\n"
            f"Wrap the environment to offer at most {_MOST_COMBINATIONS:,}."
        )
    return actions
