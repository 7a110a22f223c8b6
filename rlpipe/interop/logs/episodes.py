"""A log's rows, put in order and cut into episodes."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from rlpipe.interop.logs.cells import FILL_IN
from rlpipe.interop.logs.log import Column, Log, Request, Warn
from rlpipe.spec.errors import ConfigError

_GAP = 1.75  # times the usual interval. One lost row makes it 2.


@dataclass(frozen=True)
class Episodes:
    """E episodes with S steps in all, one after another. They point at the log's rows by index."""

    seen: np.ndarray  # [S + E], the rows of the observations
    steps: np.ndarray  # [S], the rows of the actions and rewards
    lengths: np.ndarray  # [E], in steps
    terminated: np.ndarray  # [E]

    @property
    def starts(self) -> np.ndarray:  # [E], indices into `steps`
        return self.lengths.cumsum() - self.lengths


def cut_into_episodes(log: Log, request: Request, warn: Warn) -> Episodes:
    """Group the rows into episodes.

    The last row of an episode that truly ends is a step, and its observation is repeated as the final one. The last
    row of an episode that was cut is not a step, and only supplies the final observation.
    """
    episode = log.episode.values if log.episode else np.zeros(len(log.rows), np.int8)
    order = np.lexsort([*(clock.values for clock in reversed(log.clocks) if request.time), episode])
    is_last = np.append(np.diff(episode[order]) != 0, True)
    is_end = log.terminated.values[order] if log.terminated else is_last & request.all_terminated
    if log.episode is None:
        is_last |= is_end
    _check_times(log, request, order, ~is_last[:-1], warn)
    _check_ends(log, order, is_end & ~is_last)

    is_step = ~is_last | is_end
    is_alone = ~is_step & np.append(True, is_last[:-1])
    if is_alone.all():
        raise ConfigError(
            "every episode has only one row, so no action has a next observation.\n"
            "Give --episode a column that stays the same through an episode. If each row is a whole episode, add "
            "--all-terminated."
        )
    if is_alone.any():
        first = order[is_alone.argmax()]
        warn(
            f"episodes that were cut after one row have no step, and are left out: {is_alone.sum():,}. The first is "
            f"{episode_at(log, first)}."
        )
    ends = is_last & ~is_alone
    lengths = np.diff(is_step.cumsum()[ends], prepend=0)
    episodes = Episodes(order.repeat(~is_alone + is_end.astype(np.int8)), order[is_step], lengths, is_end[ends])
    for column in (*log.actions, log.reward):
        if len(missing := episodes.steps[np.isnan(column.values[episodes.steps])]):
            raise ConfigError(
                f"row {log.rows[missing.min()]}, column {column.name!r}: the cell is empty, or not a number.\n"
                + ("Write 0 where a step earned nothing." if column is log.reward else FILL_IN)
            )
    _warn_of_likely_mistakes(log, episodes, order[~is_step], warn)
    return episodes


def episode_at(log: Log, index: int) -> str:
    """Words for the episode that has this row."""
    if log.episode is None or log.episode.labels is None:
        return f"the episode of row {log.rows[index]}"
    name, label = log.episode.name, str(log.episode.labels[log.episode.values[index]].as_py())
    return label if label.casefold().startswith(name.casefold()) else f"{name} {label}"


def _check_times(log: Log, request: Request, order: np.ndarray, goes_on: np.ndarray, warn: Warn) -> None:
    """`goes_on` [N - 1] says which rows of `order` are followed by one of the same episode."""
    if not (log.clocks and goes_on.any()):
        return
    change = np.zeros(len(goes_on))  # of the first clock that changes
    for clock in log.clocks:
        change = np.where(change, change, np.diff(clock.values[order]))
    names = " ".join(repr(clock.name) for clock in log.clocks)

    def rows(is_wrong: np.ndarray) -> str:
        before, after = order[is_wrong.argmax() :][:2]
        return f"rows {log.rows[before]} and {log.rows[after]}" + (f" of {episode_at(log, before)}" * bool(log.episode))

    apart = "If they are of different episodes, give --episode a column that tells them apart."
    if request.time and (is_same := goes_on & (change == 0)).any():
        raise ConfigError(f"{rows(is_same)} have the same {names}.\nDelete a row that is there twice. {apart}")
    if (goes_back := goes_on & (change < 0)).any():
        raise ConfigError(
            f"{rows(goes_back)} are out of order: {names} goes back.\n"
            f"Sort the rows with --time {names}, or add --keep-order if their order is right. {apart}"
        )
    usual = np.median(change[goes_on])
    if len(log.clocks) == 1 and usual and (is_gap := goes_on & (change > _GAP * usual)).any():
        warn(
            f"{names} has gaps: {is_gap.sum():,}. The first is between {rows(is_gap)}, and is "
            f"{change[is_gap.argmax()] / usual:,.1f} times the usual interval. Each gap counts as one step. If rows "
            "are missing there, or a new episode began, give the later rows an episode of their own."
        )


def _check_ends(log: Log, order: np.ndarray, is_early: np.ndarray) -> None:
    if log.terminated and is_early.any():
        end, after = order[is_early.argmax() :][:2]
        raise ConfigError(
            f"row {log.rows[end]}, column {log.terminated.name!r}: {episode_at(log, end)} ends here, but goes on in "
            f"row {log.rows[after]}.\nMark only an episode's last step, and give each episode a name of its own. If "
            "the rows are out of order, add --time COLUMN."
        )


def _warn_of_likely_mistakes(log: Log, episodes: Episodes, cut_rows: np.ndarray, warn: Warn) -> None:
    if not log.reward.values[episodes.steps].any():
        cause = "Check --reward."
        if np.nan_to_num(log.reward.values[cut_rows]).any():
            cause = (
                f"{log.reward.name!r} is paid only in the episodes' last rows, which are no steps where an episode was "
                "cut. If they are true ends, add --all-terminated or --terminated COLUMN."
            )
        warn(f"every step's reward is 0. {cause}")
    is_longest = episodes.lengths == episodes.lengths.max()
    if log.terminated and episodes.terminated.all() and is_longest.sum() > max(2, len(is_longest) / 2):
        warn(
            f"{log.terminated.name!r} marks every episode as a true end, and most have exactly the greatest length, "
            f"{episodes.lengths.max():,}. If a time limit stopped those, they were cut, and should not be marked."
        )
    if log.episode and _differ_only_in_case(log.episode):
        warn(f"some names in {log.episode.name!r} differ only in letter case. They count as different episodes.")


def _differ_only_in_case(column: Column) -> bool:
    return column.labels is not None and len(pc.utf8_lower(column.labels).unique()) < len(column.labels)
