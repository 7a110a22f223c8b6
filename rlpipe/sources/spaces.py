"""From Gymnasium spaces to an `EnvSpec`."""

import functools
import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlpipe.sources.faults import described
from rlpipe.sources.wrappers import FrameStack
from rlpipe.spec.actions import Actions, BoxActions, DiscreteActions, FactoredActions, Leaf, MixedActions
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.spaces import MASK, EnvSpec, ObsPart

_MOST_COMBINATIONS = 4096
_MOST_DIGITS = 15  # a message rounds a count that has more digits than this
_MOST_OPTIONS = 1_000_000  # a network has an output for each, or a weight for each value that it sees
_MOST_NUMBERS = 10_000_000  # in one observation or action; a full-HD picture has 6 million
_WIDEST_REAL_RANGE = 1e3  # wider bounds on floats usually stand for "unbounded"
_SMALLEST_GREY_IMAGE = 8
_USABLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_PLAIN = EnvConfig(kind="gym", id="any")

Path = tuple[int | str, ...]


def describe_spaces(
    observation_space: Space, action_space: Space, config: EnvConfig = _PLAIN, stack: FrameStack | None = None
) -> EnvSpec:
    """Describe the spaces as an `EnvSpec`, leaving out the leaves of the observations that no network can read."""
    check_sizes(observation_space, action_space)
    parts = tuple(
        ObsPart(name=_name("obs", path), path=path, source_shape=space.shape or (), **_part(space, path, config, stack))
        for path, space in _leaves(observation_space)
        if isinstance(space, _USABLE)
    )
    if not parts and (unusable := unusable_leaves(observation_space)):
        raise ConfigError(
            f"observations of type {next(iter(unusable.values()))} are not supported.\n"
            "Wrap the environment to give Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict observations."
        )
    if not parts:
        raise ConfigError(f"the observation space {observation_space} is empty.\nGive it at least one entry.")
    actions = _actions(action_space, config.factored_actions)
    if config.action_bounds:
        low, high = config.action_bounds
        if not isinstance(actions, BoxActions) or actions.n != len(low):
            raise ConfigError(
                f"env.action_bounds is for a Box of {len(low)} numbers, and the actions are {action_space}.\n"
                "Set env.action_bounds=null."
            )
        actions = actions.model_copy(update={"low": tuple(low), "high": tuple(high)})
    return _with_mask(EnvSpec(parts=parts, actions=actions), config.action_mask)


def declared(env: Any, attribute: str, name: str) -> Space:
    """The space that an environment with one agent keeps in this attribute."""
    if isinstance(space := getattr(env, attribute, None), Space):
        return space
    found = (
        f"no {attribute}"
        if space is None
        else f"{'a method' if callable(space) else described(space)} as its {attribute}"
    )
    raise ConfigError(f"{name} has {found}.\nSet self.{attribute} in its constructor, to one of gymnasium.spaces.")


def declared_for(agent: Hashable, env: Any, method: str, name: str) -> Space:
    """The space that a game's method gives for this agent."""
    cure = f"Define the method {method}(self, agent), and return one of gymnasium.spaces."
    if not callable(ask := getattr(env, method)):
        raise ConfigError(f"{name} has {described(ask)} as its {method}.\n{cure}")
    try:
        with warnings.catch_warnings(action="ignore"):  # PettingZoo's default warns, and then looks in a dict
            space = ask(agent)
    except AttributeError as error:
        if error.name != f"{method}s":
            raise
        raise ConfigError(f"{name} has no {method}.\n{cure}") from None
    if not isinstance(space, Space):
        raise ConfigError(f"the {method} of {name} gave {described(space)} for {agent}.\n{cure}")
    return space


def with_mask_declared(observation_space: Space, action_space: Space, key: str | None) -> Space:
    """Add an action mask to an observation space that omits it. `key` is the value of `env.mask_beside`."""
    if key is None or key == "auto" or not (options := sum(_actions(action_space, factored=True).choices)):
        return observation_space
    if isinstance(observation_space, spaces.Dict) and MASK in observation_space.spaces:  # some agents may declare it
        return observation_space
    members = {key: observation_space} if key else dict(getattr(observation_space, "spaces", {}))
    return spaces.Dict([*members.items(), (MASK, spaces.MultiBinary(options))])


def covering(given: Sequence[Space]) -> Space:
    """The space that holds all the copies' observations. Only the bounds of their Boxes may differ."""
    first = given[0]
    if all(space is first for space in given):
        return first
    for other in given:
        if _outline(other) != _outline(first):
            raise ConfigError(
                f"one copy of the environment has the observations {first}, and another {other}.\n"
                "Give all copies the same shapes and types. Only the bounds of a Box may differ."
            )
    each: Any = given
    if isinstance(first, spaces.Dict):
        return spaces.Dict([(key, covering([space[key] for space in each])) for key in first.spaces])
    if isinstance(first, spaces.Tuple):
        return spaces.Tuple(map(covering, zip(*each, strict=True)))
    if not isinstance(first, spaces.Box):
        return first
    low = functools.reduce(np.minimum, (space.low for space in each))
    high = functools.reduce(np.maximum, (space.high for space in each))
    return spaces.Box(np.asarray(low), np.asarray(high), first.shape, each[0].dtype)


def _outline(space: Space) -> dict[Path, Any]:
    usable = ((path, leaf) for path, leaf in _leaves(space) if isinstance(leaf, _USABLE))
    return {path: (leaf.shape, leaf.dtype) if isinstance(leaf, spaces.Box) else leaf for path, leaf in usable}


def check_sizes(observation_space: Space, action_space: Space) -> None:
    """Refuse spaces that are too large. This reads only shapes, so it is safe before a space's bounds are copied."""
    for name, space in (("observation", observation_space), ("action", action_space)):
        count = sum(math.prod(leaf.shape or ()) for _, leaf in _leaves(space) if isinstance(leaf, _USABLE))
        if count > _MOST_NUMBERS:
            raise ConfigError(
                f"an {name} has {count:,} numbers, and a run takes at most {_MOST_NUMBERS:,}.\n"
                "Wrap the environment to make it smaller."
            )


def _check_width(name: str, count: int, cure: str = "Wrap the environment to use fewer.") -> None:
    if count > _MOST_OPTIONS:
        raise ConfigError(f"{name} has {count:,} values, and a network takes at most {_MOST_OPTIONS:,}.\n{cure}")


def unusable_leaves(space: Space) -> dict[str, str]:
    """The type of each leaf that no network can read, by the leaf's name."""
    return {_name("obs", path): type(leaf).__name__ for path, leaf in _leaves(space) if not isinstance(leaf, _USABLE)}


def _leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(child, (*path, key))
    else:
        yield path, space


def _name(root: str, path: Path) -> str:
    return "/".join([root, *map(str, path)])


def _with_mask(spec: EnvSpec, source: str | None) -> EnvSpec:
    options = sum(spec.actions.choices)
    # These actions number the combinations of several entries, whereas a mask lists each entry's options. If the two
    # counts happened to be equal, the mask would be silently misread, so we never use one.
    if isinstance(spec.actions, DiscreteActions) and len(spec.actions.sizes) > 1:
        if source in ("info", "method"):
            raise ConfigError("a mask needs an output for each option of each entry.\nUse env.factored_actions=true.")
        return spec
    if source in ("info", "method"):
        if not options:
            raise ConfigError(f"env.action_mask={source} needs discrete actions.\nLeave it at auto.")
        part = ObsPart(name=MASK, kind="vector", source_shape=(options,), dtype="uint8")
        return spec.model_copy(update={"parts": (*spec.parts, part), "action_mask": MASK})
    found = [part for part in spec.parts if part.path[:1] == (MASK,)]
    if source is None or not (found and options):
        return spec
    if not (ordered := _in_order_of_choices(found, spec.actions)):
        shapes = " and ".join(str(list(part.source_shape)) for part in found)
        raise ConfigError(
            f"the observation's {MASK} has shape {shapes}, and the actions have {options} options.\n"
            "Give an entry for each: in one array, or in a Dict or Tuple like the actions'. "
            "If it is no mask, use env.action_mask=null."
        )
    if len(ordered) == 1:
        return spec.model_copy(update={"action_mask": ordered[0].name})
    return spec.model_copy(update={"action_mask": f"obs/{MASK}", "mask_leaves": tuple(part.name for part in ordered)})


def _in_order_of_choices(parts: list[ObsPart], actions: Actions) -> list[ObsPart]:
    """Sort the leaves of a mask into the order of the actions' choices. Returns an empty list if they do not match."""
    leaves = getattr(actions, "discrete", actions).leaves if hasattr(actions, "leaves") else ()
    if len(parts) > 1 and any(isinstance(key, str) for part in parts for key in part.path[1:]):
        parts = [part for leaf in leaves for part in parts if part.path[1:][: len(leaf.path)] == leaf.path != ()]
    ends = np.cumsum([math.prod(part.shape) for part in parts]).tolist()
    choice_ends = np.cumsum(actions.choices).tolist()
    fits = ends[-1:] == choice_ends[-1:] and set(ends) <= set(choice_ends)
    return parts if fits and all(len(part.shape) == 1 for part in parts) else []


def _part(space: Any, path: Path, config: EnvConfig, stack: FrameStack | None) -> dict[str, Any]:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes, starts = _choices(space, _name("obs", path))
        return {"kind": "discrete", "dtype": "int64", "sizes": sizes, "shift": starts}
    if isinstance(space, spaces.MultiBinary):
        _check_width(_name("obs", path), math.prod(space.shape))
        return {"kind": "vector", "dtype": "uint8"}
    small = space.dtype in (np.uint8, np.bool_)
    leaf = _layout(space.shape, small, config.image_stacks, stack)
    if leaf["kind"] == "vector":
        cure = "Wrap the environment to use fewer, or to give an image as [H, W, C]."
        _check_width(_name("obs", path), math.prod(space.shape), cure)
    low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
    if leaf["kind"] == "image":
        low, high = low.min(keepdims=True), high.max(keepdims=True)
    with np.errstate(invalid="ignore", over="ignore"):
        span = high - low
        # Values in [0, 1] stay as they are, which keeps sparse grids and one-hot vectors sparse.
        scaled = (span > 0) & (span <= _WIDEST_REAL_RANGE) & ~((low == 0) & (high == 1))
        shift = np.where(scaled, low + span / 2, 0.0)
        scale = 2 / np.where(scaled, span, 2.0)
    floats = "float64" if config.float64 and not np.can_cast(space.dtype, np.float32) else "float32"
    return leaf | {"dtype": "uint8" if small else floats, "shift": shift.tolist(), "scale": scale.tolist()}


def _layout(shape: tuple[int, ...], is_bytes: bool, image_stacks: bool, stack: FrameStack | None) -> dict[str, Any]:
    def is_image(shape: tuple[int, ...]) -> bool:
        return len(shape) == 3 or (len(shape) == 2 and is_bytes and min(shape) >= _SMALLEST_GREY_IMAGE)

    if image_stacks and is_image(frame := shape[1:]) and (stack or len(frame) == 3):
        once = {"stack": stack.size, "repeats_first": stack.repeats_first} if stack else {}
        return {"kind": "image", "channels_first": len(frame) == 2 or _channels_first(frame), **once}
    if is_image(shape):
        return {"kind": "image", "channels_first": len(shape) == 3 and _channels_first(shape)}
    return {"kind": "vector"}


def _channels_first(shape: tuple[int, ...]) -> bool:
    """Guess whether an image's channels come first.

    Two adjacent axes of equal length are taken to be the height and the width. If there are none, the channels are the
    shorter of the first and the last axis.
    """
    if shape[0] == shape[1] or shape[1] == shape[2]:
        return shape[0] != shape[1]
    return shape[0] < shape[2]


def _choices(space: Any, name: str) -> tuple[list[int], list[int]]:
    """The number of values and the first value of each entry."""
    if isinstance(space, spaces.MultiBinary):
        count = int(np.prod(space.shape))
        sizes, starts = [2] * count, [0] * count
    elif isinstance(space, spaces.Box):
        starts = [int(low) for low in space.low.ravel()]
        sizes = [int(high) - low + 1 for low, high in zip(starts, space.high.ravel(), strict=True)]
    else:
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        starts = np.ravel(space.start).tolist()
    _check_width(name, sum(sizes), "Wrap the environment to use a Box of floats there, or fewer values.")
    return sizes, starts


def _actions(space: Space, factored: bool) -> Actions:
    whole: list[Leaf] = []
    real: list[Leaf] = []
    sizes, starts, low, high = list[int](), list[int](), list[float](), list[float]()
    for path, member in _leaves(space):
        if not isinstance(member, _USABLE):
            raise ConfigError(
                f"{_name('action', path)} is a {type(member).__name__}, which no algorithm can choose.\n"
                "Wrap the environment to take Discrete, MultiDiscrete, MultiBinary or Box actions there."
            )
        leaf = Leaf(path=path, shape=member.shape or (), dtype=str(member.dtype))
        # We check the size before we build any list with an item for each entry.
        _check_width(leaf.name, math.prod(leaf.shape))
        if isinstance(member, spaces.Box) and np.issubdtype(member.dtype, np.floating):
            real.append(leaf)
            low += member.low.ravel().tolist()
            high += member.high.ravel().tolist()
        else:
            whole.append(leaf)
            for column, values in zip((sizes, starts), _choices(member, leaf.name), strict=True):
                column += values
    _check_width("action", sum(sizes) + len(low))
    if not (sizes or low):
        raise ConfigError(f"the action space {space} is empty.\nGive it at least one entry.")
    is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
    discrete = FactoredActions(options=tuple(sizes), starts=tuple(starts), leaves=tuple(whole))
    if real and is_nested:
        box = BoxActions(low=tuple(low), high=tuple(high), shape=(len(low),), dtype="float64")
        return MixedActions(discrete=discrete, box=box, box_leaves=tuple(real))
    if real:
        return BoxActions(low=tuple(low), high=tuple(high), shape=real[0].shape, dtype=real[0].dtype)
    if is_nested or (factored and len(sizes) > 1):
        return discrete
    digits = sum(map(math.log10, sizes))  # the product itself may be too long to work out or to print
    if len(sizes) > 1 and (digits > _MOST_DIGITS or math.prod(sizes) > _MOST_COMBINATIONS):
        count = f"about 1e{digits:.0f}" if digits > _MOST_DIGITS else f"{math.prod(sizes):,}"
        raise ConfigError(
            f"the action space {space} has {count} combinations, and this algorithm has an output for "
            f"each, up to {_MOST_COMBINATIONS:,}.\nUse algorithm=apex_dqn, r2d2 or ppo, which have one for each entry; "
            "or env.factored_actions=true, if your own class takes actions [B, K]."
        )
    return DiscreteActions(sizes=tuple(sizes), starts=tuple(starts), shape=whole[0].shape, dtype=whole[0].dtype)
