"""The env runner, which steps a source with the exploring policies and returns the resulting fragments."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from rlpipe.acting.driver import ACT, ENVIRONMENT, RECORD, Driver, Observer
from rlpipe.acting.fragments import Cutter, Explorer
from rlpipe.acting.ladder import ladder_ranks
from rlpipe.acting.players import OURS, Seating
from rlpipe.acting.tallies import Tallies
from rlpipe.compat.fallbacks import dropped
from rlpipe.sources.opening import open_source
from rlpipe.spec import metrics
from rlpipe.spec.calls import read_calls
from rlpipe.spec.fragment import Fragment
from rlpipe.spec.job import Job, Stream, derive_seed, seed_global_generators
from rlpipe.spec.rivals import Rival
from rlpipe.spec.stopwatch import Stopwatch
from rlpipe.spec.turns import Step, Turns

_WAIT = "env_runners/wait"

# Its arguments are the job, the policy, the runner's index and restart count, and the streams' ranks [B].
MakeExplorer = Callable[[Job, str, int, int, np.ndarray], Explorer]


def _own_explorer(job: Job, policy: str, index: int, restart_count: int, rank: np.ndarray) -> Explorer:
    # These are imported late, so that a runner without a network of its own does not load torch.
    from rlpipe.acting.explorer import LocalExplorer
    from rlpipe.algorithms.modules import device_for

    return LocalExplorer(
        job, policy, index, restart_count, rank, device_for(job.config.cluster.num_gpus_per_env_runner)
    )


class EnvRunner(Observer):
    def __init__(self, job: Job, index: int, restart_count: int = 0, make_explorer: MakeExplorer | None = None) -> None:
        config, cluster = job.config, job.config.cluster
        self.index, self._job = index, job
        self._seed = derive_seed(config.seed, Stream.ENV, index, restart_count)
        self._rng = np.random.default_rng(self._seed)
        ranks = {
            policy: ladder_ranks(index, cluster.num_env_runners, job.copies_per_runner * job.lineup.size(policy))
            for policy in job.specs
        }
        make = make_explorer or _own_explorer
        explorers = {policy: make(job, policy, index, restart_count, rank) for policy, rank in ranks.items()}
        seed_global_generators(self._seed)
        source = self.source = open_source(config.env, job.copies_per_runner, 1 + index, self._seed)
        source.spread_episodes()
        self._cutters = {
            policy: Cutter(source, policy, explorer, ranks[policy], cluster.rollout_fragment_length)
            for policy, explorer in explorers.items()
        }
        self._seating = Seating(source, {OURS: self})
        self._tallies = Tallies(source, self._seating)
        self._watch = Stopwatch(config.profile, _WAIT, ACT, ENVIRONMENT, RECORD)
        self._driver = Driver(source, self._seating, [self._tallies, self], self._watch)
        self._ready: deque[Fragment] = deque()  # one step may complete a fragment of each policy
        self._calls = ""  # the log of the callbacks' calls that have been applied to the environments
        self._idle_since: float | None = None
        self._driver.reset(self._seed)

    def sample(self, weights: Any = None) -> Fragment:
        """Return the next fragment of any policy. If `weights` are given, they are loaded first."""
        start = time.perf_counter()
        if weights is not None:
            self._load(weights)
        self._watch.lap(_WAIT)
        while not self._ready:
            for cutter in self._cutters.values():
                if cutter.has_fragment:
                    self._ready.append(cutter.take(self.index, self._tallies.tally))
            if not self._ready:
                self._driver.step()
        fragment = self._ready.popleft()
        fragment.tally = self._tallies.take()
        fragment.tally.merge(metrics.Tally(warnings=dropped()))
        self._watch.lap(RECORD)
        self._watch.report(fragment.tally)
        idle_since, self._idle_since = self._idle_since or start, time.perf_counter()
        fragment.tally.add(metrics.RUNNER_WAIT, start - idle_since, self._idle_since - idle_since)
        return fragment

    def restart_episodes(self, seed: int | None = None) -> None:
        """Truncate the running episodes and reset the source, for example after an evaluation has borrowed it."""
        for cutter in self._cutters.values():
            cutter.interrupt()
        self._driver.reset(int(self._rng.integers(2**30)) if seed is None else seed)

    def close(self) -> None:
        self.source.close()

    def act(self, turns: Turns) -> np.ndarray:
        return self._cutters[turns.policy].act()

    def observe(self, step: Step) -> None:
        if step.ended is not None:
            for cutter in self._cutters.values() if step.ended.crashes else ():
                cutter.abandon(list(step.ended.crashes))
            if len(self._seating.players) > 1:
                self._seat_rivals(step.ended.copy)
        for turns in step.turns:
            if len(ours := self._seating.ours(turns)):
                self._cutters[turns.policy].arrive(ours)

    def _load(self, weights: Any) -> None:
        for cutter in self._cutters.values():
            cutter.load(weights)
        if weights.rival:
            self._meet(weights.rival)
        if weights.calls != self._calls:
            for call in read_calls(weights.calls.removeprefix(self._calls)):
                self.source.call(call)
            self._calls = weights.calls
            # A new runner began its first episodes before it had applied these calls, so it begins them again.
            if self._idle_since is None:
                self.restart_episodes(self._seed)

    def _meet(self, rival: Rival) -> None:
        """Make this member of self-play's pool the opponent in new games. Earlier ones stay until their games end."""
        from rlpipe.acting.network_player import Networks  # imported late, since it loads torch
        from rlpipe.algorithms.modules import algorithms_of

        players, key = self._seating.players, 1 + rival.env_steps
        player = players.pop(key, None)
        if player is None:
            networks = Networks(algorithms_of(self._job), stochastic=True).load(rival.weights)
            player = networks.player(self.source, self._rng)
        for idle in [other for other in players if other != OURS and other not in self._seating.table]:
            del players[idle]
        players[key] = player

    def _seat_rivals(self, copies: np.ndarray) -> None:  # [E], the copies that are about to begin an episode
        table, newest = self._seating.table, next(reversed(self._seating.players))
        table[copies] = OURS
        copies = copies[self._rng.random(len(copies)) < self._job.config.env.pool_share]
        table[copies, self._rng.integers(2, size=len(copies))] = newest
