"""The action space that a log implies, and its actions in that space."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from rlpipe.interop.logs.log import Column, Log, Request, Warn
from rlpipe.spec.errors import ConfigError

_MOST_CHOICES = 1000


@dataclass(frozen=True)
class Action:
    """One column of the action."""

    name: str
    values: np.ndarray  # [S]
    low: float
    high: float
    choices: list[str] | None = None  # of a discrete action: what the table calls each, from `low` to `high`


def read_actions(log: Log, steps: np.ndarray, request: Request, warn: Warn) -> list[Action]:
    """`steps` [S] are indices of the log's rows."""
    actions = []
    for index, column in enumerate(log.actions):
        bounds = (given[index % len(given)] if given else None for given in (request.action_low, request.action_high))
        actions.append((_choice if request.discrete else _amount)(column, steps, log.rows, *bounds))
        if np.ptp(actions[-1].values) == 0:
            warn(f"{column.name!r} never changes, so the log cannot show what another action would do.")
    return actions


def in_their_space(actions: list[Action]) -> tuple[spaces.Space, np.ndarray]:  # [S] or [S, A]
    low, high = np.array([(action.low, action.high) for action in actions]).T
    values = np.column_stack([action.values for action in actions])
    if actions[0].choices is None:
        return spaces.Box(low.astype(np.float32), high.astype(np.float32)), values
    start, sizes = low.astype(np.int64), (high - low + 1).astype(np.int64)
    if len(actions) == 1:
        return spaces.Discrete(sizes[0], start=start[0]), values[:, 0]
    return spaces.MultiDiscrete(sizes, start=start), values


def _amount(column: Column, steps: np.ndarray, rows: np.ndarray, low: float | None, high: float | None) -> Action:
    values = column.values[steps]
    low, high = float(values.min()) if low is None else low, float(values.max()) if high is None else high
    for is_outside, words in (
        (values < low, f"below --action-low {low:g}"),
        (values > high, f"above --action-high {high:g}"),
    ):
        if is_outside.any():
            first = steps[is_outside].min()
            raise ConfigError(
                f"row {rows[first]}, column {column.name!r}: {column.values[first]!s} is {words}.\n"
                "Widen the bounds, or correct the cell."
            )
    return Action(column.name, values, low, high)


def _choice(column: Column, steps: np.ndarray, rows: np.ndarray, low: float | None, high: float | None) -> Action:
    """Whole numbers such as 0, 1 and 3 stay as they are. Words, and levels such as 0, 50 and 100, are numbered."""
    seen, numbered = np.unique(column.values[steps], return_inverse=True)
    are_whole = column.labels is None and not np.mod(seen, 1).any()
    has_bounds = low is not None or high is not None
    if has_bounds and not are_whole:
        raise ConfigError(f"column {column.name!r} is not all whole numbers.\nLeave out the action's bounds.")
    if are_whole and (has_bounds or np.ptp(seen) < 2 * len(seen)):
        action = _amount(column, steps, rows, low, high)
        _check_count(column, int(action.high - action.low) + 1)
        choices = [str(number) for number in range(int(action.low), int(action.high) + 1)]
        return Action(column.name, action.values.astype(np.int64), action.low, action.high, choices)
    _check_count(column, len(seen))
    choices = [column.text_of(value) for value in seen]
    return Action(column.name, numbered, 0, len(seen) - 1, choices)


def _check_count(column: Column, count: int) -> None:
    if count > _MOST_CHOICES:
        raise ConfigError(
            f"column {column.name!r} would have {count:,} choices, and the limit is {_MOST_CHOICES:,}.\n"
            "If the action is an amount, leave out --discrete."
        )
