"""The metrics and warnings of an env runner's episodes."""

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
    """It counts only the seats that the learning policies play."""

    def __init__(self, source: Source, seating: Seating) -> None:
        self._source, self._seating, self._taken = source, seating, 0
        self._newest: dict[str, Turns] = {}
        self.tally = metrics.Tally()

    def observe(self, step: Step) -> None:
        for cause in step.restarts:
            self.tally.count(metrics.ENV_RESTARTS)
            self.tally.warn(f"a copy of {self._source.name} raised {cause}, and was restarted")
        if step.ended is not None:
            self._count(step.ended)
        for turns in step.turns:
            self._newest[turns.policy] = turns
            for key, (given, values) in self._seating.ours(turns).info.items() if turns.info else ():
                self.tally.add(metrics.INFO_PREFIX + key, float(values[given].sum()), int(given.sum()))

    def take(self) -> metrics.Tally:
        """All since the last call."""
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

    def _count(self, ended: Episodes) -> None:
        tally, lineup, is_whole = self.tally, self._source.lineup, ~ended.was_cut
        if ended.crashes:
            is_whole &= ~np.isin(ended.copy, list(ended.crashes))
        if not (count := int(np.count_nonzero(is_whole))):
            return
        returns = ended.returns[is_whole]  # [E, seats]
        tally.add(metrics.SUCCESS, int(np.count_nonzero(ended.succeeded[is_whole])), count)
        if len(lineup.agents) == 1:
            tally.add_episodes(returns[:, 0].tolist(), ended.length[is_whole].tolist())
            return
        played = ~np.isnan(returns) & (self._seating.table[ended.copy[is_whole]] == OURS)
        returns = np.where(played, returns, 0)
        tally.add_episodes(returns.sum(1).tolist(), ended.length[is_whole].tolist())
        for agent, total, episodes in zip(lineup.agents, returns.sum(0).tolist(), played.sum(0).tolist(), strict=True):
            tally.add(metrics.AGENT_RETURN_PREFIX + agent, total, episodes)
        for policy in filter(None, self._source.specs):
            is_its = np.array(lineup.policies) == policy
            tally.add(prefix_of(policy) + metrics.RETURN, float(returns[:, is_its].sum()), count)
