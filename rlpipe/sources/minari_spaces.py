"""Checks that a Minari dataset's spaces are those of the policy that is to learn from it."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.sources.spaces import describe_spaces
from rlpipe.spec.actions import Actions, BoxActions
from rlpipe.spec.columns import SAME_COLUMNS, Columns
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.spaces import EnvSpec

CURE = "Record it in this environment, with the same wrappers."
_IMPORT_CURE = (
    "Import it again, with a column for each entry of the environment's observation, and with its actions: see "
    "--categories COLUMN=COUNT, --action-low, --action-high and --discrete."
)

LeafPath = tuple[int | str, ...]  # the path to a leaf in a nested space


def check_spaces(dataset: Any, columns: Columns | None, spec: EnvSpec, may_be_narrower: bool) -> None:
    """Raise ConfigError unless the dataset's spaces match `spec`.

    With `may_be_narrower`, the action bounds of an imported table need only lie within ours, since a table does not
    record the true bounds. If ours come from a table too, the actions are judged when they are read.
    """
    env = EnvConfig(kind="gym", id="any", action_mask=None, factored_actions=hasattr(spec.actions, "leaves"))
    action_space = _in_order(dataset.action_space, action_paths(spec.actions))
    found = describe_spaces(dataset.observation_space, action_space, env)
    theirs, ours = ({part.name: part.describe() for part in each.observed_parts} for each in (found, spec))
    cure = CURE if columns is None else _IMPORT_CURE
    whose = "the environment's" if spec.columns is None else "the policy's"
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name) != ours.get(name, "").replace("float64", "float32"):
            raise ConfigError(
                f"has other observations: its {name} is {theirs.get(name, 'absent')}, "
                f"and {whose} is {ours.get(name, 'absent')}.\n{cure}"
            )
    fits = may_be_narrower and columns is not None and _bounds_suit(found.actions, spec)
    if not (fits or _are_alike(found.actions.model_dump(), spec.actions.model_dump())):
        raise ConfigError(f"has other actions: {found.actions}, and {whose} have {spec.actions}.\n{cure}")
    if spec.columns and (conflict := spec.columns.conflict(columns)):
        raise ConfigError(f"does not mean what the policy's logs meant: {conflict}.\n{SAME_COLUMNS}")


def action_paths(actions: Actions) -> list[LeafPath]:
    return [leaf.path for leaf in actions.leaves] if hasattr(actions, "leaves") else [()]


def _bounds_suit(logged: Actions, spec: EnvSpec) -> bool:
    if not (isinstance(logged, BoxActions) and isinstance(ours := spec.actions, BoxActions) and logged.n == ours.n):
        return False
    with np.errstate(over="ignore"):  # an imported table's bounds are rounded to float32
        gaps = np.diff(np.array([ours.low, logged.low, logged.high, ours.high], np.float32), axis=0)
    return spec.columns is not None or bool((gaps >= 0).all())


def _are_alike(theirs: Any, ours: Any) -> bool:
    """Whether two action spaces, as `model_dump` gives them, match apart from dtypes and the rounding of bounds."""
    if isinstance(theirs, dict):
        return theirs.keys() == ours.keys() and all(_are_alike(theirs[k], ours[k]) for k in ours if k != "dtype")
    if isinstance(theirs, tuple):
        return len(theirs) == len(ours) and all(map(_are_alike, theirs, ours))
    return math.isclose(theirs, ours, rel_tol=1e-6) if isinstance(theirs, float) else bool(theirs == ours)


def _in_order(space: spaces.Space, paths: list[LeafPath]) -> spaces.Space:
    """The space with each Dict's keys in the order of `paths`, since Minari sorts them."""

    def member(key: int | str, inner: spaces.Space) -> spaces.Space:
        return _in_order(inner, [path[1:] for path in paths if path[:1] == (key,)])

    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([member(index, inner) for index, inner in enumerate(space)])
    if not isinstance(space, spaces.Dict):
        return space
    keys = dict.fromkeys([*(str(path[0]) for path in paths if path and path[0] in space.keys()), *space.keys()])  # noqa: SIM118
    return spaces.Dict([(key, member(key, space[key])) for key in keys])
