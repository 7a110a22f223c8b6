"""The learner's side of a run: take in fragments, train, and say when something is due."""

import math
import time
from collections.abc import Callable
from typing import Protocol

from rlpipe.core import metrics
from rlpipe.core.fragment import Fragment, Weights
from rlpipe.core.job import Job, Stream, derive_seed
from rlpipe.core.reports import Counters, Progress, Snapshot
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.limiter import RateLimiter
from rlpipe.training.learner import Learner
from rlpipe.training.modules import algorithm_of, device_for


class FragmentSource(Protocol):
    def receive(self, timeout: float, current: Callable[[], Weights]) -> Fragment | None:
        """The next fragment, if one comes in time. Runners that are due new weights get `current()`."""


class _Every:
    """Fires each time a growing count passes a multiple of the period."""

    def __init__(self, period: int | None) -> None:
        self._period = period
        self._passed = 0

    def fires(self, count: int) -> bool:
        if self._period is None or count // self._period == self._passed:
            return False
        self._passed = count // self._period
        return True


class LearnerLoop:
    def __init__(self, job: Job, source: FragmentSource) -> None:
        config = self._config = job.config
        algorithm = algorithm_of(job)
        device = device_for(config.cluster.num_gpus_per_learner)
        self.learner = Learner(algorithm, derive_seed(config.seed, Stream.NETWORK), device, job.initial_weights)
        self.replay = ReplayBuffer(job.spec, config.replay, algorithm.view(), derive_seed(config.seed, Stream.REPLAY))
        self._limiter = RateLimiter(config.replay.samples_per_insert, config.replay.learning_starts)
        self._source = source
        self._evaluate = _Every(config.evaluation.every_env_steps)
        self._keep = _Every(config.checkpoint.snapshot_every_env_steps)
        self._tally = metrics.Tally()
        self._started: float | None = None
        self._end = math.inf
        self._intake = 0  # fragments to look for before the next update, when no ratio is held
        self._counters = Counters()

    @property
    def is_out_of_time(self) -> bool:
        return time.perf_counter() >= self._end

    def advance(self, seconds: float) -> Progress:
        """Work for about `seconds`, or until an evaluation, a snapshot or the end is due."""
        start = time.perf_counter()
        self._started = self._started or start
        stop, limiter = self._config.stop, self._limiter
        self._end = self._started + (stop.time_s or math.inf)
        deadline = min(start + seconds, self._end)
        evaluate = keep = False
        stop_reason = None
        while not (evaluate or keep or stop_reason) and (now := time.perf_counter()) < deadline:
            may_update = limiter.may_sample and self.replay.has_items
            if may_update and not (limiter.may_insert and self._intake):
                self._update()
            elif stop.env_steps is not None and limiter.inserted >= stop.env_steps:
                stop_reason = "env_steps"
            elif self._insert(timeout=0 if may_update else deadline - now):
                evaluate, keep = self._evaluate.fires(limiter.inserted), self._keep.fires(limiter.inserted)
        now = time.perf_counter()
        self._counters = Counters(now - self._started, limiter.inserted, limiter.sampled, self.learner.updates)
        self._tally.add(metrics.LEARNER_WAIT, 0, now - start)
        tally, self._tally = self._tally, metrics.Tally()
        snapshot = Snapshot(self._counters, self.learner.get_policy()) if evaluate or keep else None
        return Progress(
            self._counters,
            tally,
            self.replay.storage.env_steps,
            self.replay.nbytes,
            to_evaluate=snapshot if evaluate else None,
            to_keep=snapshot if keep else None,
            stop_reason=stop_reason or ("time_s" if now >= self._end else None),
        )

    def checkpoint(self) -> Snapshot:
        # Counted afresh, since a failure may have cut the last `advance` short.
        counters = Counters(self._counters.time_s, self._limiter.inserted, self._limiter.sampled, self.learner.updates)
        return Snapshot(counters, self.learner.get_policy(), self.learner.get_state())

    def _update(self) -> None:
        sample = self.replay.sample(self.learner.algorithm.settings.batch_size)
        self.replay.update_priorities(sample.keys, self.learner.update(sample, self._tally))
        self._limiter.sampled += sample.batch.env_steps
        self._intake = self._config.cluster.num_env_runners

    def _insert(self, timeout: float) -> bool:
        start = time.perf_counter()
        fragment = self._source.receive(timeout, self._weights)
        self._tally.add(metrics.LEARNER_WAIT, time.perf_counter() - start, 0)
        if fragment is None:
            self._intake = 0
            return False
        self._intake = max(0, self._intake - 1)
        self.replay.add(fragment)
        self._limiter.inserted += fragment.env_steps
        self._tally.merge(fragment.tally)
        self._tally.add(metrics.POLICY_LAG, self.learner.updates - fragment.version)
        return True

    def _weights(self) -> Weights:
        return Weights(self.learner.updates, self.learner.get_weights())
