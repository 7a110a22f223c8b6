"""Converts a Minari dataset's arrays to `Episodes`, and refuses invalid values, such as NaN or a forbidden action."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.sources.episodes import Episodes
from rlpipe.sources.minari_arrays import REWARDS, TERMINATIONS, Fault, Recorded
from rlpipe.sources.minari_spaces import action_paths
from rlpipe.sources.reading import as_part, undefined
from rlpipe.spec.actions import BoxActions, nest
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.spaces import MASK, EnvSpec, ObsPart

_UNDEFINED = "a number that is NaN or infinite"
# A policy that learnt from one table may be given another. This share of its actions may exceed the policy's bounds.
_MOST_CLIPPED = 0.01


def episodes_of(recorded: Recorded, spec: EnvSpec, space: spaces.Space) -> Episodes:
    arrays, lengths, actions = recorded.arrays, recorded.lengths, spec.actions
    terminated = arrays[TERMINATIONS][lengths.cumsum() - 1].astype(bool)
    obs = {part.name: _observed(recorded, part, part.select(space), terminated) for part in spec.observed_parts}
    if spec.action_mask == MASK:
        try:
            obs[MASK] = actions.flat_mask(arrays["infos", MASK], int((lengths + 1).sum())).astype(np.uint8)
        except ValueError as error:
            raise Fault(f"a mask that {error}", recorded.ids[0]) from error
    for path in action_paths(getattr(actions, "discrete", actions)) if actions.choices else ():
        _refuse(recorded, np.mod(arrays["actions", *path], 1) != 0, "a fraction as a discrete action")
    leaves = [arrays["actions", *path] for path in action_paths(actions)]
    if spec.columns and isinstance(actions, BoxActions):
        _check_amounts(leaves[0], actions)
    action = actions.encode(nest(actions.leaves, leaves) if hasattr(actions, "leaves") else leaves[0])
    with np.errstate(over="ignore"):
        episodes = Episodes(obs, action, arrays[REWARDS].astype(np.float32), lengths, terminated)
    for array in (episodes.action, episodes.reward):
        _refuse(recorded, ~np.isfinite(array), _UNDEFINED)
    chosen = action.reshape(len(action), -1)[:, : len(actions.choices)]
    _refuse(recorded, _is_outside(chosen, actions.choices), "an action outside its space")
    if (mask := spec.mask_in(obs)) is not None:
        _refuse(recorded, ~actions.allowed(action, mask[episodes.rows]), "an action that its mask rules out")
    return episodes


def _observed(recorded: Recorded, part: ObsPart, leaf: Any, terminated: np.ndarray) -> np.ndarray:  # [S + E, *shape]
    given, last = recorded.arrays["observations", *part.path], (recorded.lengths + 1).cumsum() - 1
    try:
        array = as_part(given, part, leaf, len(given))
    except ValueError:
        for number, rows in zip(recorded.ids, np.split(given, last[:-1] + 1), strict=True):
            try:
                as_part(rows, part, leaf, len(rows))
            except ValueError as error:
                raise Fault(f"an observation ({part.name}) that does not fit its space ({error})", number) from error
        raise
    if part.kind == "discrete":
        _refuse(
            recorded, _is_outside(array - part.shift, part.sizes), f"an observation ({part.name}) outside its space"
        )
    elif array.dtype.kind == "f" and not np.isfinite(array).all():
        # Nothing is learnt from a terminal observation, so an invalid value in one is replaced by the value from the
        # episode's first observation.
        is_wrong, ends, firsts = undefined(array, part, leaf), last[terminated], (last - recorded.lengths)[terminated]
        array[ends], is_wrong[ends] = np.where(is_wrong[ends], array[firsts], array[ends]), False
        _refuse(recorded, is_wrong, _UNDEFINED)
    return array


def _check_amounts(logged: np.ndarray, actions: BoxActions) -> None:  # [S, ...]
    """Two logs of one plant rarely have the same extremes, so a few actions may be clipped to the policy's bounds."""
    amounts, (low, high) = logged.reshape(len(logged), -1), np.array([actions.low, actions.high], np.float32)
    if (share := ((amounts < low) | (amounts > high)).any(1).mean()) > _MOST_CLIPPED:
        raise ConfigError(
            f"has {share:.0%} of its actions outside the policy's bounds, {low.tolist()} to {high.tolist()}.\n"
            "Import the policy's own table with an --action-low and --action-high that cover both, and train again."
        )


def _refuse(recorded: Recorded, is_wrong: np.ndarray, what: str) -> None:  # [S, ...] or [S + E, ...]
    if is_wrong.any():
        rows = recorded.lengths + (len(is_wrong) > recorded.lengths.sum())
        first = is_wrong.reshape(len(is_wrong), -1).any(1).argmax()
        raise Fault(what, recorded.ids[rows.cumsum().searchsorted(first, "right")])


def _is_outside(values: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:  # [N, K], counted from 0 -> [N, K]
    return np.asarray((values < 0) | (values >= sizes))
