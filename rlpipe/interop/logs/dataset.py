"""A table's episodes as a dataset: read, described and written."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlpipe.interop.logs.actions import Action, in_their_space, read_actions
from rlpipe.interop.logs.episodes import Episodes, cut_into_episodes, episode_at
from rlpipe.interop.logs.log import Log, Request, Warn, read_log
from rlpipe.interop.logs.observations import Entry, as_observations, entry_names, observation_space, read_observations
from rlpipe.interop.logs.table import open_table
from rlpipe.interop.minari_files import fill_storage, new_storage
from rlpipe.sources.dataset import COLUMNS

_CHOICES_SHOWN = 12


@dataclass(frozen=True)
class Dataset:
    request: Request
    log: Log
    episodes: Episodes
    observations: list[Entry]
    actions: list[Action]

    @classmethod
    def read(cls, request: Request, warn: Warn) -> "Dataset":
        names = list(itertools.chain(*request.columns().values()))
        with open_table(request.table, names, request.encoding) as table:
            log = read_log(table, request, warn)
            episodes = cut_into_episodes(log, request, warn)
            observations = read_observations(log, episodes.seen)
            return cls(request, log, episodes, observations, read_actions(log, episodes.steps, request, warn))

    def write(self, data: Path, name: str) -> None:
        log, episodes = self.log, self.episodes
        action_space, actions = in_their_space(self.actions)
        columns = {
            "observation": entry_names(self.observations),
            "action": [action.name for action in self.actions],
            "reward": log.reward.name,
            "choices": {action.name: action.choices for action in self.actions if action.choices},
            "categories": {entry.name: entry.categories for entry in self.observations if entry.categories},
        }
        about = {"description": f"Imported by rlpipe from {self.request.table.name}", COLUMNS: columns}
        storage = new_storage(data, name, observation_space(self.observations), action_space, about)
        observations, rewards = as_observations(self.observations), log.reward.values[episodes.steps]
        fill_storage(storage, observations, actions, rewards, episodes.lengths, episodes.terminated)

    def describe(self) -> Iterator[str]:
        """Lines that say what was understood."""
        log, episodes, request = self.log, self.episodes, self.request
        lengths, ended = episodes.lengths, int(episodes.terminated.sum())
        clocks = " and ".join(column.name for column in log.clocks)
        order = f"as in the table, which agrees with {clocks}" if clocks else "as in the table; --time sorts the rows"
        named = f"by {log.episode.name}" if log.episode else "as no --episode was given"
        yield f"Table        {len(log.rows):,} rows; {log.layout}"
        yield f"Order        {f'by {clocks}' if request.time else order}"
        yield f"Episodes     {len(lengths):,}, {named}: {ended:,} with a true end, and {len(lengths) - ended:,} cut"
        each = f"{lengths.min():,}" + f" to {lengths.max():,}" * bool(np.ptp(lengths))
        cut = "; a cut episode's last row is only its last observation" * (ended < len(lengths))
        yield f"Steps        {lengths.sum():,} in all, {each} in an episode{cut}"

        width = max(len(column.name) for column in (*log.observations, *log.actions, log.reward))
        yield f"Observation  {_describe_space(self.observations)}"
        for entry in self.observations:
            yield f"  {entry.name:{width}}  {_describe_entry(entry)}"
        if request.discrete:
            sizes = " x ".join(str(len(action.choices or ())) for action in self.actions)
            yield f"Action       {'Multi' * (len(self.actions) > 1)}Discrete, with {sizes} choices"
        else:
            are_given = request.action_low and request.action_high
            bounds = "" if are_given else "; its bounds are those seen, unless --action-low and --action-high give them"
            yield f"Action       Box of shape [{len(self.actions)}]{bounds}"
        for action in self.actions:
            yield f"  {action.name:{width}}  {_describe_action(action)}"

        rewards = log.reward.values[episodes.steps]
        returns, first_rows = np.add.reduceat(rewards, episodes.starts), episodes.steps[episodes.starts]
        worst, best = (
            f"{returns[i]:.6g} ({episode_at(log, first_rows[i])})" for i in (returns.argmin(), returns.argmax())
        )
        yield "Reward       of a step"
        yield f"  {log.reward.name:{width}}  {_spread(rewards)}"
        yield f"Return       mean {returns.mean():.6g}, lowest {worst}, highest {best}"


def _spread(values: np.ndarray) -> str:
    return f"{values.min():z.6g} to {values.max():z.6g}, mean {values.mean(dtype=np.float64):.6g}"


def _describe_space(entries: list[Entry]) -> str:
    sizes = [len(entry.categories or ()) for entry in entries]
    if all(sizes):
        return f"{'Multi' * (len(sizes) > 1)}Discrete, with {' x '.join(map(str, sizes))} values"
    return f"Box of shape [{len(entry_names(entries))}]" + "; each category has an entry that is 1 or 0" * any(sizes)


def _describe_entry(entry: Entry) -> str:
    if entry.categories is None:
        return _spread(entry.values)
    if entry.categories == list(map(str, range(count := len(entry.categories)))):
        return f"the numbers 0 to {count - 1}, of which {np.count_nonzero(np.bincount(entry.values)):,} occur"
    return _numbering(entry.values, 0, entry.categories, "rows")


def _describe_action(action: Action) -> str:
    if action.choices is None:
        return f"{_spread(action.values)}; bounds {action.low:.6g} and {action.high:.6g}"
    return _numbering(action.values, int(action.low), action.choices, "steps")


def _numbering(values: np.ndarray, first: int, names: list[str], unit: str) -> str:
    counts = np.bincount(values - first, minlength=len(names))
    parts = [
        f"{number}{f' = {choice}' * (choice != str(number))} ({unit}: {count:,})"
        for number, choice, count in zip(itertools.count(first), names, counts, strict=False)
    ]
    return ", ".join(parts[:_CHOICES_SHOWN]) + ", ..." * (len(parts) > _CHOICES_SHOWN)
