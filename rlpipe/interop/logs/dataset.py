"""A table's episodes as a dataset: read, described and written."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gymnasium import spaces

from rlpipe.interop.logs.actions import Action, in_their_space, read_actions
from rlpipe.interop.logs.episodes import Episodes, cut_into_episodes, episode_at
from rlpipe.interop.logs.log import Log, Request, Warn, read_log
from rlpipe.interop.logs.table import open_table
from rlpipe.interop.minari_files import fill_storage, new_storage
from rlpipe.sources.dataset import COLUMNS

_CHOICES_SHOWN = 12


@dataclass(frozen=True)
class Dataset:
    request: Request
    log: Log
    episodes: Episodes
    actions: list[Action]

    @classmethod
    def read(cls, request: Request, warn: Warn) -> "Dataset":
        names = list(itertools.chain(*request.columns().values()))
        with open_table(request.table, names, request.encoding) as table:
            log = read_log(table, request, warn)
            episodes = cut_into_episodes(log, request, warn)
            return cls(request, log, episodes, read_actions(log, episodes.steps, request, warn))

    def write(self, data: Path, name: str) -> None:
        log, episodes = self.log, self.episodes
        observations = np.empty((len(episodes.seen), len(log.observations)), np.float32)
        for index, column in enumerate(log.observations):
            observations[:, index] = column.values[episodes.seen]
        action_space, actions = in_their_space(self.actions)
        columns = {
            "observation": [column.name for column in log.observations],
            "action": [action.name for action in self.actions],
            "reward": log.reward.name,
            "choices": {action.name: action.choices for action in self.actions if action.choices},
        }
        about = {"description": f"Imported by rlpipe from {self.request.table.name}", COLUMNS: columns}
        storage = new_storage(data, name, spaces.Box(-np.inf, np.inf, observations.shape[1:]), action_space, about)
        rewards = log.reward.values[episodes.steps]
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
        yield f"Observation  Box of shape [{len(log.observations)}]"
        for column in log.observations:
            yield f"  {column.name:{width}}  {_spread(column.values[episodes.seen])}"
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


def _describe_action(action: Action) -> str:
    if action.choices is None:
        return f"{_spread(action.values)}; bounds {action.low:.6g} and {action.high:.6g}"
    counts = np.bincount(action.values - int(action.low), minlength=len(action.choices))
    parts = [
        f"{number}{f' = {choice}' * (choice != str(number))} (steps: {count:,})"
        for number, choice, count in zip(itertools.count(int(action.low)), action.choices, counts, strict=False)
    ]
    return ", ".join(parts[:_CHOICES_SHOWN]) + ", ..." * (len(parts) > _CHOICES_SHOWN)
