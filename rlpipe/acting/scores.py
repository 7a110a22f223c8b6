"""The observer that collects the results of an evaluation's episodes."""

from collections import Counter
from typing import Any

import numpy as np

from rlpipe.acting.driver import Observer
from rlpipe.acting.players import OURS
from rlpipe.sources.base import Source
from rlpipe.spec.reports import Evaluation
from rlpipe.spec.turns import Step, Turns


class Scores(Observer):
    """Each round plays one episode in each copy. Before a round, set `first` to the index of its first episode."""

    def __init__(self, source: Source, seats: np.ndarray) -> None:
        """`seats` [episodes, seats] holds the key of the player in each seat."""
        self._source, self.seats, count = source, seats, len(seats)
        self.first = 0
        self._returns, self._lengths = np.full(seats.shape, np.nan), np.zeros(count, int)
        self._was_cut, self._succeeded = np.zeros(count, bool), np.zeros(count, bool)
        self._failures: dict[int, str] = {}
        self._info: dict[str, np.ndarray] = {}  # for each key: the sum of each episode's values, and their number
        self._actions = Counter[int]()

    @property
    def returns(self) -> np.ndarray:  # [episodes]
        """Each episode's return, summed over our seats. If the environment raised, it is the return until then."""
        return np.nansum(self._returns, 1, where=self.seats == OURS)

    @property
    def outcomes(self) -> np.ndarray:  # [episodes]
        """1 for a win, 0.5 for a draw and 0 for a loss. The higher return wins, and a crash counts as a loss."""
        outcomes = (1 + np.sign(self.returns - np.nansum(self._returns, 1, where=self.seats != OURS))) / 2
        outcomes[list(self._failures)] = 0
        return outcomes

    def observe(self, step: Step) -> None:
        for turns in step.turns:
            episode = self.first + turns.copy
            for key, (given, values) in turns.info.items():
                if (counted := given & (self.seats[episode, turns.seat] == OURS)).any():
                    sums, counts = self._info.setdefault(key, np.zeros((2, len(self.seats))))
                    np.add.at(sums, episode[counted], values[counted])
                    np.add.at(counts, episode[counted], 1)
        if (ended := step.ended) is not None:
            episode = self.first + ended.copy
            self._returns[episode], self._lengths[episode] = ended.returns, ended.length
            self._was_cut[episode], self._succeeded[episode] = ended.was_cut, ended.succeeded
            self._failures |= {self.first + copy: cause for copy, cause in ended.crashes.items()}

    def acted(self, turns: Turns, action: Any) -> None:
        if action.ndim == 1 and self._source.lineup.size() == 1:
            chosen, times = np.unique(action[~turns.done], return_counts=True)
            self._actions.update(dict(zip(chosen.tolist(), times.tolist(), strict=True)))

    def evaluation(self, env_steps: int, has_agents: bool, **more: Any) -> Evaluation:
        lineup, actions = self._source.lineup, self._actions
        with np.errstate(invalid="ignore"):
            by_episode = {f"info/{key}": (sums / counts).tolist() for key, (sums, counts) in self._info.items()}
        policies = filter(None, self._source.specs)
        return Evaluation(
            self.returns.tolist(),
            self._lengths.tolist(),
            env_steps,
            {key: float(sums.sum() / counts.sum()) for key, (sums, counts) in self._info.items()},
            success_rate=float(self._succeeded.mean()) if self._source.tells_success else None,
            num_cut=int(self._was_cut.sum()),
            action_share=max(actions.values()) / actions.total() if actions else None,
            agent_returns=self._means(lineup.agents, lineup.agents) if has_agents else {},
            policy_returns=self._means(lineup.policies, policies),
            failures=self._failures,
            by_episode=by_episode | {"success_rate": self._succeeded.astype(float).tolist()},
            **more,
        )

    def _means(self, names: tuple[str, ...], wanted: Any) -> dict[str, float]:
        """For each name in `wanted`, the summed return of its seats, averaged over the episodes in which we held any.

        `names` gives the name of each seat, which is that of its agent or of its policy.
        """
        played = (self.seats == OURS) & ~np.isnan(self._returns)
        masks = {name: played & (np.array(names) == name) for name in wanted}
        return {name: float(self._returns[its].sum() / its.any(1).sum()) for name, its in masks.items() if its.any()}
