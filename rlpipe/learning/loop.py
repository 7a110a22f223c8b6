"""The learner's main loop. It receives fragments, trains, and reports when an evaluation or a snapshot is due."""

import dataclasses
import math
import time
from base64 import b64decode, b64encode
from typing import Any

import torch

from rlpipe.algorithms.clock import Clock
from rlpipe.learning.sources import FragmentSource
from rlpipe.learning.trainee import INSERT, PRIORITIES, SAMPLE, UPDATE, Trainee
from rlpipe.spec import metrics
from rlpipe.spec.errors import SaveError
from rlpipe.spec.fragment import Arrays, Weights
from rlpipe.spec.group import Group
from rlpipe.spec.job import Job, Stream, derive_seed
from rlpipe.spec.lineup import of_all, prefix_of
from rlpipe.spec.reports import Counters, Progress, Snapshot
from rlpipe.spec.rivals import Pool, Rival
from rlpipe.spec.stopwatch import Stopwatch
from rlpipe.store.buckets import LOCK, Store
from rlpipe.store.uploads import WriteBehind

_GROUP_PATIENCE_S = 0.005  # the other learners wait while one looks for a fragment
# Self-play's current rival changes after about this many fragments from each runner. Changing it more often would be
# slow, since a runner needs a forward pass for every rival that is still playing in one of its games.
_FRAGMENTS_PER_RIVAL = 8
_RECEIVE, _OTHER = "transport/receive", "learner/other"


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

    def left(self, count: int) -> float:
        """How much the count must grow to reach the next multiple."""
        return math.inf if self._period is None else self._period - count % self._period


class LearnerLoop:
    """Runs one learner, in lockstep with any others.

    In each iteration, the learners exchange their counts, and all make the same decision from those and from the first
    learner's clock.
    """

    def __init__(self, job: Job, source: FragmentSource, group: Group | None = None) -> None:
        config = self._config = job.config
        group = self._group = group or Group()
        self._watch = Stopwatch(config.profile, _RECEIVE, INSERT, SAMPLE, PRIORITIES, UPDATE, _OTHER)
        self.trainees = {policy: Trainee(job, policy, group, self._watch) for policy in job.specs}
        torch.manual_seed(derive_seed(config.seed, Stream.LOSS, group.rank, job.restart_count))
        self._job, self._source = job, source
        self._storage: Store | None = None
        self._sees_folder = False
        self._evaluate = _Every(config.evaluation.every_env_steps)
        self._keep = _Every(config.checkpoint.snapshot_every_env_steps)
        self._tally = metrics.Tally()
        self._before = Counters()  # the run's counters at the time when this loop started or was restored
        self._started: float | None = None
        self._received = self._trained = 0  # by this learner
        self._intake = 0  # fragments to poll for before the next update, if runners do not wait for the learner
        self._published: Weights | None = None
        self.calls = ""  # the log of all calls that callbacks have made to the environments
        self.pool: Pool = ()  # self-play's opponents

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
            counters, ready, intake = self._agree()
            for trainee in self.trainees.values():
                trainee.follow_schedules(counters.kept_steps)
            self._watch.lap(_OTHER)
            evaluate, keep = self._evaluate.fires(counters.steps), self._keep.fires(counters.steps)
            if evaluate or keep or counters.time_s >= deadline:
                break
            if (most := self._updates_left(counters)) <= 0:
                stop_reason = "updates"
                break
            if ready and not intake:
                self._trained += ready.update(counters.steps, most)
                self._intake = ready.feed.runs_free * max(1, self._source.num_healthy)
            elif stop.env_steps is not None and counters.kept_steps >= stop.env_steps:
                stop_reason = "env_steps"
                break
            else:
                self._insert(timeout=0 if ready else deadline - counters.time_s)
        stop_reason = stop_reason or ("time_s" if counters.time_s >= end else None)
        for trainee in self.trainees.values():
            (trainee.flush if evaluate or keep or stop_reason else trainee.pause)()
        self._tally.add(metrics.LEARNER_WAIT, 0, time.perf_counter() - start)
        is_due = (evaluate or keep) and self._group.rank == 0
        snapshot = Snapshot(counters, self._policies()) if is_due else None
        return Progress(
            counters,
            self._take_tally(),
            self._gauges(),
            to_evaluate=snapshot if evaluate else None,
            to_keep=snapshot if keep else None,
            stop_reason=stop_reason,
        )

    def checkpoint(self, is_last: bool = False) -> Snapshot:
        """Save this learner's feeds, and return a snapshot with one part for each policy.

        Only the first learner's snapshot includes the weights and the optimisers' state.
        """
        for trainee in self.trainees.values():
            trainee.flush()
        counters, store = self._agree()[0], self._store()
        rng = b64encode(torch.get_rng_state().numpy().tobytes()).decode()
        parts = [
            part | {"torch_rng": rng} | ({"policy": policy, "updates": trainee.updates.count} if policy else {})
            for (policy, trainee), part in zip(self.trainees.items(), self._save_feeds(store, is_last), strict=True)
        ]
        if store is None and self._config.checkpoint.replay and self._config.replay.enabled:
            self._tally.warn(
                "the learners cannot reach the run folder, so checkpoints leave out the replay, and a resume will "
                "refill it. A shared folder or run_dir=s3://... keeps it"
            )
        if self._group.rank > 0:
            return Snapshot(counters, {}, parts=parts)
        states = of_all({policy: trainee.learner.get_state() for policy, trainee in self.trainees.items()})
        return Snapshot(counters, self._policies(), states, parts)

    def restore(self, saved: Snapshot) -> None:
        self._before, store, is_whole = saved.counters, self._store(), True
        for every in (self._evaluate, self._keep):
            every.fires(saved.counters.steps)
        shares = _shares_of(saved, list(self.trainees))
        for policy, trainee in self.trainees.items():
            is_whole &= trainee.restore(shares[policy], store)
        parts = next(iter(shares.values())).parts
        if self._group.rank < len(parts) and (rng := parts[self._group.rank].get("torch_rng")):
            torch.set_rng_state(torch.frombuffer(bytearray(b64decode(rng)), dtype=torch.uint8))
        if not is_whole and saved.counters.kept_steps:
            self._tally.warn("the checkpoint has no replay that fits this run, so learning waits for it to refill")

    def _updates_left(self, counters: Counters) -> float:
        """How many updates may be made before the loop must stop.

        A run from a dataset uses updates as its clock, so it also stops exactly where an evaluation or a snapshot is
        due.
        """
        budget = self._config.stop.updates or math.inf
        if not self._config.is_offline:
            return budget - counters.updates
        return min(budget - counters.kept_steps, self._evaluate.left(counters.steps), self._keep.left(counters.steps))

    def _policies(self) -> Arrays:
        return of_all({policy: trainee.learner.get_policy() for policy, trainee in self.trainees.items()})

    def _save_feeds(self, store: Store | None, is_last: bool) -> list[dict[str, Any]]:
        feeds = [trainee.feed for trainee in self.trainees.values()]
        try:
            if not isinstance(store, WriteBehind):
                return [feed.save(store) for feed in feeds]
            store.settle(patient=is_last)  # the previous checkpoint's files must all have been uploaded
            parts = [feed.save(store) for feed in feeds]
            if is_last:
                store.settle(patient=True)
            return parts
        except OSError as error:
            if self._job.url:
                raise SaveError(f"the replay could not be saved: {error}") from error
            return [feed.save(None) | {"unsaved": error.strerror or str(error)} for feed in feeds]

    def _store(self) -> Store | None:
        """The store for the replay, or None if the replay is not saved or some learner cannot see the run folder.

        A learner recognises the folder by the trial's token in its lock file.
        """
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

    def _agree(self) -> tuple[Counters, Trainee | None, bool]:
        """Exchange counts with the other learners.

        Returns the run's counters, the policy to train next (None if no feed is ready), and whether any learner wants
        to poll for a fragment first.
        """
        trainees, own = self.trainees.values(), [self._elapsed(), self._received, self._trained, self._intake]
        start, statuses = len(own), [trainee.status() for trainee in trainees]
        for status in statuses:
            own += status
        rows, ready, updates = self._group.gather(own), None, 0
        for trainee, status in zip(trainees, statuses, strict=True):
            may_train = trainee.agree([row[start : start + len(status)] for row in rows])
            if may_train and (ready is None or trainee.updates.count < ready.updates.count):
                ready = trainee
            start, updates = start + len(status), updates + trainee.updates.count
        times, received, trained, intake, *_ = zip(*rows, strict=True)
        env_steps, trained_steps = self._before.env_steps + sum(received), self._before.trained_steps + sum(trained)
        lost = self._before.lost_steps, self._before.lost_s
        return Counters(times[0], int(env_steps), int(trained_steps), updates, *lost), ready, any(intake)

    def _insert(self, timeout: float) -> None:
        start = time.perf_counter()
        if self._group.size > 1:
            timeout = min(timeout, _GROUP_PATIENCE_S)
        # A runner produces the fragments of all policies together, so the feed that can use the fewest sets the limit.
        rooms = [room for trainee in self.trainees.values() if (room := trainee.feed.room) is not None]
        fragment = self._source.receive(timeout, self._weights, min(rooms, default=None))
        self._tally.add(metrics.LEARNER_WAIT, time.perf_counter() - start, 0)
        self._watch.lap(_RECEIVE)
        self._intake = 0 if fragment is None else max(0, self._intake - 1)
        if fragment is not None:
            self._received += fragment.env_steps
            self._tally.merge(fragment.tally)
            trainee = self.trainees[fragment.policy]
            trainee.insert(fragment)
            # Updates beyond the usual replay ratio wait until no fragment is ready, so that they never delay a runner.
            if self._config.replay.spare_ratio and trainee.feed.runs_free:
                self._intake = max(1, self._intake)

    def _take_tally(self) -> metrics.Tally:
        """Return the metrics so far, and reset them. With several policies, each one's also appear under its name."""
        tally, self._tally = self._tally, metrics.Tally()
        self._watch.report(tally)
        for policy, trainee in self.trainees.items():
            own, trainee.tally = trainee.tally, metrics.Tally()
            tally.merge(own)
            for name, (total, weight) in own.sums.items() if policy else ():
                tally.add(prefix_of(policy) + name, total, weight)
        return tally

    def _gauges(self) -> dict[str, float]:
        """This learner's gauges. They are summed over the learners, so only the first reports the shared values."""
        gauges: dict[str, float] = {
            metrics.HEALTHY: self._source.num_healthy,
            metrics.DROPPED: self._source.num_dropped,
        }
        for policy, trainee in self.trainees.items():
            own = {metrics.REPLAY_SIZE: trainee.feed.env_steps, metrics.REPLAY_BYTES: trainee.feed.nbytes}
            gauges |= {name: gauges.get(name, 0) + value for name, value in own.items()}
            own[metrics.UPDATES] = trainee.updates.count * (self._group.rank == 0)
            gauges |= {prefix_of(policy) + name: value for name, value in own.items() if policy}
        values = dict(self._clock.scheduled)
        for name, value in self._config.replay.values_at(self._clock.env_steps).items():
            values[f"replay_{name}" if name in values else name] = value
        return gauges | {metrics.SCHEDULE_PREFIX + name: x for name, x in values.items() if self._group.rank == 0}

    @property
    def _clock(self) -> Clock:
        """The clock of the first policy. All policies' clocks have the same step count."""
        return next(iter(self.trainees.values())).algorithm.run_clock

    def _weights(self) -> Weights:
        """Without an update, runners need a new message only if a schedule depends on the step count."""
        clock, known = self._clock, self._published
        env_steps = known.env_steps if known and not clock.scheduled else clock.env_steps
        offers = {policy: trainee.updates.for_runners() for policy, trainee in self.trainees.items()}
        version = sum(count for count, _ in offers.values())
        if known is None or known.age != (version, env_steps, len(self.calls)):
            arrays = of_all({policy: fetch() for policy, (_, fetch) in offers.items()})
            versions = {policy: count for policy, (count, _) in offers.items() if policy}
            known = Weights(version, arrays, clock.env_steps, self.calls, self._rival(), versions)
        self._published = known
        return known

    def _rival(self) -> Rival | None:
        """The current opponent in self-play. The pool's members take turns."""
        cluster = self._config.cluster
        period = _FRAGMENTS_PER_RIVAL * max(1, cluster.num_envs) * cluster.rollout_fragment_length
        return self.pool[self._clock.env_steps // period % len(self.pool)] if self.pool else None


def _shares_of(saved: Snapshot, policies: list[str]) -> dict[str, Snapshot]:
    """Split a checkpoint by policy. Updates that were made after it was saved are divided evenly."""
    shares = {policy: saved.of(policy) for policy in policies}
    counts = [share.parts[0].get("updates", 0) if share.parts else 0 for share in shares.values()]
    lost = saved.counters.updates - sum(counts)
    for index, (policy, count) in enumerate(zip(policies, counts, strict=True)):
        counters = dataclasses.replace(saved.counters, updates=count + (lost + index) // len(policies))
        shares[policy] = dataclasses.replace(shares[policy], counters=counters)
    return shares
