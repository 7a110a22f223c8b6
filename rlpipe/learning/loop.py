"""A learner's side of a run: take in fragments, train, and say when something is due."""

import contextlib
import math
import time
from base64 import b64decode, b64encode
from typing import Any

import numpy as np
import torch

from rlpipe.algorithms.base import Algorithm
from rlpipe.algorithms.modules import algorithm_of, can_record, device_for, make_module
from rlpipe.learning.cpu_learner import CpuLearner
from rlpipe.learning.feeds import follow_schedules, make_feed
from rlpipe.learning.gpu_learner import GpuLearner
from rlpipe.learning.learner import Learner, Priorities
from rlpipe.learning.sources import FragmentSource
from rlpipe.learning.updates import ThreadedUpdates, Updates
from rlpipe.networks.encoder import use_cpu_kernels
from rlpipe.replay.feed import Feed
from rlpipe.spec import metrics
from rlpipe.spec.errors import SaveError
from rlpipe.spec.fragment import Fragment, Weights
from rlpipe.spec.group import Group
from rlpipe.spec.job import Job, Stream, derive_seed
from rlpipe.spec.reports import Counters, Progress, Snapshot
from rlpipe.spec.rivals import Pool, Rival
from rlpipe.spec.stopwatch import Stopwatch
from rlpipe.store.buckets import LOCK, Store
from rlpipe.store.uploads import WriteBehind

_GROUP_PATIENCE_S = 0.005  # the other learners wait while one looks for a fragment
_FRAGMENTS_PER_RIVAL = 8  # of each runner, which makes a pass through every rival that it has a game with
_RECEIVE, _UPDATE, _OTHER = "transport/receive", "learner/update", "learner/other"
_INSERT, _SAMPLE, _PRIORITIES = "replay/insert", "replay/sample", "replay/priorities"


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


def _make_learner(job: Job, algorithm: Algorithm, group: Group) -> Learner:
    config, device = job.config, device_for(job.config.cluster.num_gpus_per_learner)
    arguments = algorithm, derive_seed(config.seed, Stream.NETWORK), device, job.initial_weights, group
    records = can_record(algorithm, make_module(algorithm), config, device)
    if device == "cuda":
        return GpuLearner(*arguments, graphs=records)
    learner = CpuLearner(*arguments, threads=config.cluster.num_threads_per_learner) if records else Learner(*arguments)
    for module in (learner.module, learner.target) if config.cluster.cpu_graphs else ():
        use_cpu_kernels(module, only_acts=False)
    return learner


def _make_updates(job: Job, learner: Learner) -> Updates:
    """An on-policy round needs its newest weights at once. Inline, environments would share the thread's generators."""
    config = job.config
    is_threaded = isinstance(learner, GpuLearner) and config.replay.enabled and config.cluster.runtime == "ray"
    return ThreadedUpdates(learner, algorithm_of(job)) if is_threaded else Updates(learner)


class LearnerLoop:
    """Learners take each turn together: all decide from the same gathered counts, and by the first one's clock."""

    def __init__(self, job: Job, source: FragmentSource, group: Group | None = None) -> None:
        config = self._config = job.config
        group = self._group = group or Group()
        self.learner = _make_learner(job, algorithm_of(job), group)
        self._updates = _make_updates(job, self.learner)
        self._algorithm = self._updates.algorithm
        self.feed = self._make_feed()
        self.learner.scales.expect(max(1, config.cluster.num_envs // group.size), self.feed.demonstrated_rewards)
        torch.manual_seed(derive_seed(config.seed, Stream.LOSS, group.rank, job.restart_count))
        self._job, self._source = job, source
        self._storage: Store | None = None
        self._sees_folder = False
        self._watch = Stopwatch(config.profile, _RECEIVE, _INSERT, _SAMPLE, _PRIORITIES, _UPDATE, _OTHER)
        self._evaluate = _Every(config.evaluation.every_env_steps)
        self._keep = _Every(config.checkpoint.snapshot_every_env_steps)
        self._tally = metrics.Tally()
        self._before = Counters()  # of the run, when this loop took it over
        self._started: float | None = None
        self._received = self._trained = 0  # by this learner
        self._intake = 0  # fragments to look for before the next update, when no ratio is held
        self._published: Weights | None = None
        self.calls = ""  # to the environments, all so far
        self.pool: Pool = ()  # of self-play

    @property
    def is_out_of_time(self) -> bool:
        return self._elapsed() >= (self._config.stop.time_s or math.inf) + self._before.lost_s

    def advance(self, seconds: float) -> Progress:
        """Work for about `seconds`, or until an evaluation, a snapshot or the end is due."""
        start = time.perf_counter()
        self._started = self._started or start
        stop, stop_reason = self._config.stop, None
        end = (stop.time_s or math.inf) + self._before.lost_s
        deadline = min(self._agree()[0].time_s + seconds, end)
        while True:
            counters, may_train, intake = self._agree()
            self._follow_schedules(counters.kept_steps)
            self._watch.lap(_OTHER)
            evaluate, keep = self._evaluate.fires(counters.env_steps), self._keep.fires(counters.env_steps)
            if evaluate or keep or counters.time_s >= deadline:
                break
            if may_train and not intake:
                self._update(counters.env_steps)
            elif stop.env_steps is not None and counters.kept_steps >= stop.env_steps:
                stop_reason = "env_steps"
                break
            else:
                self._insert(timeout=0 if may_train else deadline - counters.time_s)
        stop_reason = stop_reason or ("time_s" if counters.time_s >= end else None)
        settle = self._updates.flush if evaluate or keep or stop_reason else self._updates.pause
        self._reprioritise(settle(self._tally))
        self._tally.add(metrics.LEARNER_WAIT, 0, time.perf_counter() - start)
        self._watch.report(self._tally)
        tally, self._tally = self._tally, metrics.Tally()
        is_due = (evaluate or keep) and self._group.rank == 0
        snapshot = Snapshot(counters, self.learner.get_policy()) if is_due else None
        return Progress(
            counters,
            tally,
            {
                metrics.REPLAY_SIZE: self.feed.env_steps,
                metrics.REPLAY_BYTES: self.feed.nbytes,
                metrics.HEALTHY: self._source.num_healthy,
                metrics.DROPPED: self._source.num_dropped,
                **self._scheduled(),
            },
            to_evaluate=snapshot if evaluate else None,
            to_keep=snapshot if keep else None,
            stop_reason=stop_reason,
        )

    def checkpoint(self, is_last: bool = False) -> Snapshot:
        """With this learner's part alone, and with no weights unless it is the first."""
        self._flush()
        counters, store = self._agree()[0], self._store()
        rng = b64encode(torch.get_rng_state().numpy().tobytes()).decode()
        part = self._save_feed(store, is_last) | {"torch_rng": rng}
        if store is None and self._config.checkpoint.replay and self._config.replay.enabled:
            self._tally.warn(
                "the learners cannot reach the run folder, so checkpoints leave out the replay, and a resume will "
                "refill it. A shared folder or run_dir=s3://... keeps it"
            )
        if self._group.rank > 0:
            return Snapshot(counters, {}, parts=[part])
        return Snapshot(counters, self.learner.get_policy(), self.learner.get_state(), [part])

    def restore(self, saved: Snapshot) -> None:
        has_learnt = saved.counters.updates and saved.counters.kept_steps  # `updates` also counts those that were lost
        self.learner.set_state(saved, is_blank=not (has_learnt or self._config.init_from))
        self._algorithm.run_clock.set(saved.counters.kept_steps, saved.counters.updates)
        follow_schedules(self.feed, self._algorithm, self._config.replay)
        self._before, parts = saved.counters, saved.parts or [{}]
        for every in (self._evaluate, self._keep):
            every.fires(saved.counters.env_steps)
        if self._group.rank < len(parts) and (rng := parts[self._group.rank].get("torch_rng")):
            torch.set_rng_state(torch.frombuffer(bytearray(b64decode(rng)), dtype=torch.uint8))
        if not self._load_feed(parts) and saved.counters.kept_steps:
            self._tally.warn("the checkpoint has no replay that fits this run, so learning waits for it to refill")

    def _make_feed(self) -> Feed:
        config, group = self._config, self._group
        feed = make_feed(self._algorithm, config, group, derive_seed(config.seed, Stream.REPLAY, group.rank))
        follow_schedules(feed, self._algorithm, config.replay)
        return feed

    def _load_feed(self, parts: list[dict[str, Any]]) -> bool:
        """A file may have gone since the trial checked them all."""
        with contextlib.suppress(FileNotFoundError):
            return self.feed.load(parts, self._store())
        del self.feed  # half filled; and two may not fit the memory
        self.feed = self._make_feed()
        return self.feed.load(parts, None)

    def _save_feed(self, store: Store | None, is_last: bool) -> dict[str, Any]:
        try:
            if not isinstance(store, WriteBehind):
                return self.feed.save(store)
            store.settle(patient=is_last)  # so that the state before this one is whole
            part = self.feed.save(store)
            if is_last:
                store.settle(patient=True)
            return part
        except OSError as error:
            if self._job.url:
                raise SaveError(f"the replay could not be saved: {error}") from error
            return self.feed.save(None) | {"unsaved": error.strerror or str(error)}

    def _store(self) -> Store | None:
        """Where to keep the replay, if every learner sees the very folder that the trial holds."""
        try:
            url = self._job.url
            store = self._storage = self._storage or (WriteBehind(url) if url else Store(self._job.storage))
            self._sees_folder = self._sees_folder or store.read(LOCK).startswith(self._job.token.encode())
        except OSError:
            store = None
        all_see = min(self._group.gather([self._sees_folder]))[0]
        if all_see and store is None:
            raise SaveError(f"the replay could not be saved: {self._job.storage} does not answer")
        return store if all_see and self._config.checkpoint.replay else None

    def _elapsed(self) -> float:
        return self._before.time_s + (time.perf_counter() - self._started if self._started else 0)

    def _agree(self) -> tuple[Counters, bool, bool]:
        """The run's counters, whether the feeds can give a batch, and whether any learner first wants a fragment."""
        own, scales = [self._elapsed(), self._received, self._trained, self._intake], self.learner.scales.status()
        rows, known = self._group.gather([*own, *scales, *self.feed.status()]), len(own) + len(scales)
        times, received, trained, intake, *_ = zip(*rows, strict=True)
        self.learner.scales.agree([row[len(own) : known] for row in rows])
        env_steps, trained_steps = self._before.env_steps + sum(received), self._before.trained_steps + sum(trained)
        lost = self._before.lost_steps, self._before.lost_s
        counters = Counters(times[0], int(env_steps), int(trained_steps), self._updates.count, *lost)
        return counters, self.feed.may_train([row[known:] for row in rows]), any(intake)

    def _update(self, env_steps: int) -> None:
        scales = self.learner.scales
        if scales.is_due(env_steps):
            self._flush()
            scales.fit(env_steps, self.feed)
        sample = scales.limited(self.feed.sample())
        self._watch.lap(_SAMPLE)
        self._reprioritise(self._updates.submit(sample, self._tally))
        self._trained += sample.batch.env_steps
        self._intake = self.feed.runs_free * max(1, self._source.num_healthy)
        if scales.has_changed:
            self._flush()
            scales.drop_stale(self.feed, self._updates.count)

    def _flush(self) -> None:
        self._reprioritise(self._updates.flush(self._tally))

    def _reprioritise(self, finished: list[Priorities]) -> None:
        self._watch.lap(_UPDATE)
        for keys, priorities in finished:
            self.feed.update_priorities(keys, priorities)
        self._watch.lap(_PRIORITIES)

    def _insert(self, timeout: float) -> None:
        start = time.perf_counter()
        if self._group.size > 1:
            timeout = min(timeout, _GROUP_PATIENCE_S)
        fragment = self._source.receive(timeout, self._weights, self.feed.room)
        self._tally.add(metrics.LEARNER_WAIT, time.perf_counter() - start, 0)
        self._watch.lap(_RECEIVE)
        self._intake = 0 if fragment is None else max(0, self._intake - 1)
        if fragment is None:
            return
        self._received += fragment.env_steps
        self._tally.merge(fragment.tally)
        self.learner.scales.observe(fragment, self.feed)
        self._show_algorithm(fragment)
        lag = self._updates.count - fragment.version
        if self.feed.add(fragment, lag):
            self._tally.add(metrics.POLICY_LAG, lag)
        else:
            self._tally.count(metrics.STALE)
        self._watch.lap(_INSERT)

    def _show_algorithm(self, fragment: Fragment) -> None:
        rows = {name: getattr(fragment, name) for name in ("action", "reward", "first", "terminated", "final")}
        with self._updates.lock:
            logged = self._algorithm.take_in(self.learner.module, rows | fragment.notes)
        for name, values in logged.items():
            self._tally.add(metrics.EXPLORATION_PREFIX + name, float(np.sum(values)), np.size(values))

    def _follow_schedules(self, env_steps: int) -> None:
        algorithm = self._algorithm
        if env_steps != algorithm.run_clock.env_steps:
            algorithm.run_clock.set(env_steps, self._updates.count)
            follow_schedules(self.feed, algorithm, self._config.replay)

    def _scheduled(self) -> dict[str, float]:
        """The values in use, as metrics. Gauges add up over the learners, so the first alone gives them."""
        clock = self._algorithm.run_clock
        values = dict(clock.scheduled)
        for name, value in self._config.replay.values_at(clock.env_steps).items():
            values[f"replay_{name}" if name in values else name] = value
        return {metrics.SCHEDULE_PREFIX + name: value for name, value in values.items() if self._group.rank == 0}

    def _weights(self) -> Weights:
        """Env steps alone are news only under a schedule."""
        clock, known = self._algorithm.run_clock, self._published
        env_steps = known.env_steps if known and not clock.scheduled else clock.env_steps
        version, fetch = self._updates.for_runners()
        if known is None or known.age != (version, env_steps, len(self.calls)):
            known = Weights(version, fetch(), clock.env_steps, self.calls, self._rival())
        self._published = known
        return known

    def _rival(self) -> Rival | None:
        """The pool's members take turns."""
        cluster = self._config.cluster
        period = _FRAGMENTS_PER_RIVAL * max(1, cluster.num_envs) * cluster.rollout_fragment_length
        return self.pool[self._algorithm.run_clock.env_steps // period % len(self.pool)] if self.pool else None
