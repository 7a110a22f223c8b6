"""One policy's part of a learner: its networks, its feed and its updates."""

import contextlib
import math
from typing import Any

import numpy as np
import torch

from rlpipe.algorithms.base import Algorithm
from rlpipe.algorithms.modules import algorithm_of, can_record, device_for, make_module
from rlpipe.compat import machine
from rlpipe.learning.cpu_learner import CpuLearner
from rlpipe.learning.feeds import follow_schedules, make_feed, make_logged_feed
from rlpipe.learning.gpu_learner import GpuLearner
from rlpipe.learning.learner import Learner, Priorities
from rlpipe.learning.updates import ThreadedUpdates, Updates
from rlpipe.replay.feed import Feed
from rlpipe.sources.dataset import training_episodes
from rlpipe.sources.goals import Goals
from rlpipe.spec import metrics
from rlpipe.spec.fragment import Fragment
from rlpipe.spec.group import Group
from rlpipe.spec.job import Job, Stream, derive_seed
from rlpipe.spec.reports import Snapshot
from rlpipe.spec.stopwatch import Stopwatch
from rlpipe.store.buckets import Store

INSERT, SAMPLE, PRIORITIES, UPDATE = "replay/insert", "replay/sample", "replay/priorities", "learner/update"


def _make_learner(job: Job, algorithm: Algorithm, group: Group) -> Learner:
    config, device = job.config, device_for(job.config.cluster.num_gpus_per_learner)
    arguments = algorithm, derive_seed(config.seed, Stream.NETWORK), device, job.initial_weights, group
    records = can_record(algorithm, make_module(algorithm), config, device)
    if device == "cuda":
        return GpuLearner(*arguments, graphs=records)
    if not records:
        return Learner(*arguments)
    cluster = config.cluster
    if cluster.runtime == "ray" and not cluster.address:  # torch's idle threads spin, so they get only spare cores
        spare = (machine.num_cores() - cluster.num_env_runners - 1) // cluster.num_learners
        torch.set_num_threads(max(1, min(spare, cluster.num_threads_per_learner)))
    return CpuLearner(*arguments, threads=cluster.num_threads_per_learner)


def _make_updates(job: Job, learner: Learner, is_alone: bool) -> Updates:
    """Choose whether updates are launched from a thread of their own, which is done on a GPU except in three cases.

    An on-policy round needs its newest weights at once. In an inline run, the environments would share the global
    random generators with the thread. With several policies, the threads would capture their CUDA graphs and call their
    collective operations in no fixed order.
    """
    config = job.config
    is_threaded = isinstance(learner, GpuLearner) and config.replay.enabled and config.cluster.runtime == "ray"
    return ThreadedUpdates(learner, algorithm_of(job)) if is_threaded and is_alone else Updates(learner)


class Trainee:
    def __init__(self, run: Job, policy: str, group: Group, watch: Stopwatch) -> None:
        job = run.for_policy(policy)
        self._config, self._group, self._watch = job.config, group, watch
        self.learner = _make_learner(job, algorithm_of(job), group)
        self.learner.fine_tune(job.config.fine_tuning)
        self.updates = _make_updates(job, self.learner, is_alone=len(run.specs) == 1)
        self.algorithm = self.updates.algorithm
        self._goals: Goals | None = job.goals.load() if job.goals else None
        self._seed = derive_seed(job.config.seed, Stream.REPLAY, group.rank)
        if job.config.is_offline:
            episodes = training_episodes(job.config, job.spec)
            self.feed = make_logged_feed(self.algorithm, job.config, group, self._seed, episodes)
            self.learner.scales.fit_to_logs(episodes)
        else:
            self.feed = self._make_feed()
            num_envs = max(1, job.config.cluster.num_envs // group.size)
            self.learner.scales.expect(num_envs, self.feed.demonstrated_rewards)
        if self._goals:
            self.learner.scales.expect_hindsight(self._goals.prize)
        self.tally = metrics.Tally()

    def status(self) -> list[float]:
        """The numbers that this learner shares with the others, for `agree`."""
        scales = self.learner.scales.status()
        self._num_scales = len(scales)
        return scales + self.feed.status()

    def agree(self, statuses: list[list[float]]) -> bool:
        """Take in every learner's status, and return whether the feeds can give a batch."""
        self.learner.scales.agree([status[: self._num_scales] for status in statuses])
        return self.feed.may_train([status[self._num_scales :] for status in statuses])

    def insert(self, fragment: Fragment) -> None:
        self.learner.scales.observe(fragment, self.feed)
        rows = {name: getattr(fragment, name) for name in ("action", "reward", "first", "terminated", "final")}
        rows |= {f"obs/{name}": x for name, x in fragment.obs.items()}
        with self.updates.lock:
            logged = self.algorithm.take_in(self.learner.module, rows | fragment.notes)
        for name, values in logged.items():
            self.tally.add(metrics.EXPLORATION_PREFIX + name, float(np.sum(values)), np.size(values))
        if self._goals and self._goals.is_stale:
            self.tally.warn(
                "the environment's rewards no longer agree with what its compute_reward gave before the run, as under "
                "a curriculum, so the run goes on without hindsight"
            )
        lag = self.updates.count - fragment.version
        if self.feed.add(fragment, lag):
            self.tally.add(metrics.POLICY_LAG, lag)
        else:
            self.tally.count(metrics.STALE)
        self._watch.lap(INSERT)

    def update(self, env_steps: int, most: float = math.inf) -> int:
        """Make one update, or up to `most` if the feed samples several batches at once. Return the steps trained on."""
        scales = self.learner.scales
        if scales.is_due(env_steps):
            self.flush()
            scales.fit(env_steps, self.feed)
        count = int(min(self.feed.batches_at_once, most))
        sample = scales.limited(self.feed.sample(count))
        batches = sample.split(count)
        self._watch.lap(SAMPLE)
        self._reprioritise([rated for batch in batches for rated in self.updates.submit(batch, self.tally)])
        if scales.has_changed:
            self.flush()
            scales.drop_stale(self.feed, self.updates.count)
        return sample.batch.env_steps

    def flush(self) -> None:
        """Wait for the updates that are under way, and write their priorities to the feed."""
        self._reprioritise(self.updates.flush(self.tally))

    def pause(self) -> None:
        self._reprioritise(self.updates.pause(self.tally))

    def follow_schedules(self, env_steps: int) -> None:
        if env_steps != self.algorithm.run_clock.env_steps:
            self.algorithm.run_clock.set(env_steps, self.updates.count)
            follow_schedules(self.feed, self.algorithm, self._config.replay)

    def restore(self, saved: Snapshot, store: Store | None) -> bool:
        """Restore this policy's share of a checkpoint. Return False if the feed's data must be collected again."""
        has_learnt = saved.counters.updates and saved.counters.kept_steps  # `updates` also counts those that were lost
        self.learner.set_state(saved, is_blank=not (has_learnt or self._config.init_from))
        self.algorithm.run_clock.set(saved.counters.kept_steps, saved.counters.updates)
        follow_schedules(self.feed, self.algorithm, self._config.replay)
        parts: list[dict[str, Any]] = saved.parts or [{}]
        with contextlib.suppress(FileNotFoundError):  # a file may have gone since the trial checked them all
            return self.feed.load(parts, store)
        del self.feed  # free the partly loaded feed first, since there may not be enough memory for two
        self.feed = self._make_feed()
        return self.feed.load(parts, None)

    def _make_feed(self) -> Feed:
        feed = make_feed(self.algorithm, self._config, self._group, self._seed, self._goals)
        follow_schedules(feed, self.algorithm, self._config.replay)
        return feed

    def _reprioritise(self, finished: list[Priorities]) -> None:
        self._watch.lap(UPDATE)
        if finished:
            self.feed.update_priorities(*map(np.concatenate, zip(*finished, strict=True)))
        self._watch.lap(PRIORITIES)
