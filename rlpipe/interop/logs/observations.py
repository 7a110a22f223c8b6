"""The observation space that a log implies, and its observations in that space."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from rlpipe.interop.logs.log import Column, Log, check_memory
from rlpipe.spec.errors import ConfigError

_MOST_CATEGORIES = 100_000
_MOST_AMONG_AMOUNTS = 1000  # since each category then takes an entry in every observation


@dataclass(frozen=True)
class Entry:
    """One column of the observation."""

    name: str
    values: np.ndarray  # [S + E]
    categories: list[str] | None = None  # what the table calls each; `values` are indices into these


def read_observations(log: Log, seen: np.ndarray) -> list[Entry]:
    """`seen` [S + E] are indices of the log's rows."""
    has_amounts = len(log.categories) < len(log.observations)
    entries = [
        _category(column, seen, log.rows, log.categories[index], has_amounts)
        if index in log.categories
        else Entry(column.name, column.values[seen])
        for index, column in enumerate(log.observations)
    ]
    if log.categories and has_amounts:
        check_memory(len(seen), len(entry_names(entries)))
    return entries


def entry_names(entries: list[Entry]) -> list[str]:
    """One for each number of an observation. Among amounts, each category has an entry that is 1 or 0."""
    if all(entry.categories for entry in entries):
        return [entry.name for entry in entries]
    return [
        name
        for entry in entries
        for name in ([f"{entry.name}={category}" for category in entry.categories or ()] or [entry.name])
    ]


def observation_space(entries: list[Entry]) -> spaces.Space:
    sizes = [len(entry.categories or ()) for entry in entries]
    if not all(sizes):
        return spaces.Box(-np.inf, np.inf, (len(entry_names(entries)),))
    return spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(sizes)


def as_observations(entries: list[Entry]) -> np.ndarray:  # [S + E, *the space's shape]
    space, count = observation_space(entries), len(entries[0].values)
    if not isinstance(space, spaces.Box):
        return np.column_stack([entry.values for entry in entries]).reshape(count, *space.shape or ())
    observations, index = np.zeros((count, *space.shape), np.float32), 0
    for entry in entries:
        if entry.categories:
            observations[np.arange(count), index + entry.values] = 1
        else:
            observations[:, index] = entry.values
        index += len(entry.categories or [entry.name])
    return observations


def _category(column: Column, seen: np.ndarray, rows: np.ndarray, count: int | None, has_amounts: bool) -> Entry:
    """State numbers stay as they are, so that a policy can be given the plant's own. Anything else is numbered."""
    values, most = column.values[seen], _MOST_AMONG_AMOUNTS if has_amounts else _MOST_CATEGORIES
    is_state = (column.labels is None) & (values % 1 == 0) & (values >= 0) & (values < (count or most))
    if count and not is_state.all():
        first = seen[~is_state].min()
        raise ConfigError(
            f"row {rows[first]}, column {column.name!r}: {column.text_of(column.values[first])!r} is not a whole "
            f"number from 0 to {count - 1}.\nCorrect the count in --categories {column.name}={count}, or leave it out."
        )
    if count or (is_state.all() and not has_amounts):
        kinds, numbered = range(count or int(values.max()) + 1), values.astype(np.int64)
    else:
        kinds, numbered = np.unique(values, return_inverse=True)  # type: ignore[assignment]
    if len(kinds) > most:
        raise ConfigError(
            f"column {column.name!r} would have {len(kinds):,} categories, and the limit is {most:,}.\n"
            "If it is an amount, leave it out of --categories."
        )
    return Entry(column.name, numbered, [column.text_of(kind) for kind in kinds])
