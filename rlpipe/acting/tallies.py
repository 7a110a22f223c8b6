"""The metrics and warnings of an env runner's episodes."""

from collections.abc import Sequence

import numpy as np

from rlpipe.acting.driver import Observer
from rlpipe.acting.players import OURS, Seating
from rlpipe.sources.base import Source
from rlpipe.sources.bounds import far_outside
from rlpipe.spec import metrics
from rlpipe.spec.lineup import prefix_of
from rlpipe.spec.turns import Episodes, Step, Turns

_CHECK_BOUNDS_EVERY = 16  # fragments


class Tallies(Observer):
    """Collects a runner's metrics. It counts only the seats of the learning policies, and not their opponents'."""

    def __init__(self, source: Source, seating: Seating) -> None:
        self._source, self._seating, self._taken = source, seating, 0
        self._newest: dict[str, Turns] = {}
        # The episodes that have ended since the last `take`, with the key of the player in each seat.
        self._ended: list[tuple[Episodes, np.ndarray]] = []
        self.tally = metrics.Tally()

    def observe(self, step: Step) -> None:
        for cause in step.restarts:
            self.tally.count(metrics.ENV_RESTARTS)
            self.tally.warn(f"a copy of {self._source.name} raised {cause}, and was restarted")
        if step.ended is not None:
            self._ended.append((step.ended, self._seating.table[step.ended.copy]))
        for turns in step.turns:
            self._newest[turns.policy] = turns
            for key, (given, values) in self._seating.ours(turns).info.items() if turns.info else ():
                self.tally.add(metrics.INFO_PREFIX + key, float(values[given].sum()), int(given.sum()))

    def take(self) -> metrics.Tally:
        """Return the metrics and warnings that were collected since the last call."""
        if self._ended:
            self._count(*zip(*self._ended, strict=True))
            self._ended.clear()
        source, (tally, self.tally) = self._source, (self.tally, metrics.Tally())
        if source.tells_success:
            tally.add(metrics.TELLS_SUCCESS, 1)
        if source.had_illegal_action:
            tally.warn(
                f"the policy chose an action that the mask of {source.name} rules out. An algorithm of your own "
                "must obey `inputs.action_mask` in `decide` and `explore`"
            )
        for policy, turns in self._newest.items() if self._taken % _CHECK_BOUNDS_EVERY == 0 else ():
            for message in far_outside(source.spaces[policy][0], source.specs[policy], turns.obs):
                tally.warn(f"in {source.name}, {message}")
        self._taken += 1
        return tally

    def _count(self, ended: Sequence[Episodes], players: Sequence[np.ndarray]) -> None:
        """Episodes that the run has cut, or in which the environment raised, are left out."""
        columns = [
            (e.returns, e.length, e.succeeded, e.was_cut | np.isin(e.copy, [*e.crashes]) if e.crashes else e.was_cut)
            for e in ended
        ]
        returns, lengths, succeeded, is_partial = map(np.concatenate, zip(*columns, strict=True))
        tally, lineup, is_whole = self.tally, self._source.lineup, ~is_partial
        if not (count := int(np.count_nonzero(is_whole))):
            return
        returns = returns[is_whole]  # [E, seats]
        played = ~np.isnan(returns) & (np.concatenate(players)[is_whole] == OURS)
        tally.add(metrics.SUCCESS, int(np.count_nonzero(succeeded[is_whole])), count)
        returns = np.where(played, returns, 0)
        tally.add_episodes(returns.sum(1).tolist(), lengths[is_whole].tolist())
        if len(lineup.agents) == 1:
            return
        for agent, total, episodes in zip(lineup.agents, returns.sum(0).tolist(), played.sum(0).tolist(), strict=True):
            tally.add(metrics.AGENT_RETURN_PREFIX + agent, total, episodes)
        for policy in filter(None, self._source.specs):
            is_its = np.array(lineup.policies) == policy
            tally.add(prefix_of(policy) + metrics.RETURN, float(returns[:, is_its].sum()), count)
