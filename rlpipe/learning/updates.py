"""Launches a learner's updates, either directly from the learner's loop or from a dedicated thread."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from rlpipe.algorithms.base import Algorithm
from rlpipe.learning.learner import Launch, Learner, Priorities
from rlpipe.replay.feed import Sample
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.metrics import Tally

# The number of batches queued for the thread. They keep the device busy while the loop inserts a fragment or publishes
# weights.
_QUEUED = 10
_COPY_EVERY = 8  # the number of updates between two copies of the weights for the runners
# For this many updates at the start, the loop waits until each one has been launched. A CUDA graph is recorded during
# one of them, and no other thread may use the device during a recording.
_AWAITED = 8

# A copy of the weights: the update count at which it was taken, and a function that returns the weights.
_Copy = tuple[int, Callable[[], Arrays]]


class Updates:
    """Launches a learner's updates on the calling thread.

    The caller may read and change the learner after `flush`, until the next `submit`.

    Attributes:
        algorithm: The algorithm instance that the loop uses. The loop sets its clock, and the feed of batches follows
            its scheduled settings.
        lock: `ThreadedUpdates` holds this lock while it launches an update. A launch may check a recorded graph, which
            saves and restores the module's buffers, so other threads need the lock to change them.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner, self.algorithm = learner, learner.algorithm
        self.lock = threading.Lock()

    @property
    def count(self) -> int:
        """The number of updates that have been submitted, including those that have not finished."""
        return self._learner.updates

    def submit(self, sample: Sample, tally: Tally) -> list[Priorities]:
        return self._learner.submit(sample, tally)

    def flush(self, tally: Tally) -> list[Priorities]:
        return self._learner.flush(tally)

    def pause(self, tally: Tally) -> list[Priorities]:
        """Prepare for a progress report that needs no weights, and return any new priorities."""
        return self.flush(tally)

    def for_runners(self) -> _Copy:
        return self._learner.updates, self._learner.get_weights


class ThreadedUpdates(Updates):
    """Launches updates from a dedicated thread, which keeps the device busy.

    Meanwhile, the learner's loop inserts fragments, samples batches and publishes weights.

    Results are read a fixed number of updates late, so they do not depend on the threads' timing.
    """

    def __init__(self, learner: Learner, algorithm: Algorithm) -> None:
        """`algorithm` must be a separate instance from the learner's.

        While a graph is recorded or checked, the learner's instance holds tensors in place of its scheduled settings,
        so the loop cannot safely read it.
        """
        super().__init__(learner)
        self.algorithm = algorithm
        self._thread = ThreadPoolExecutor(1, "updates")
        self._queued: deque[Future[tuple[list[Priorities], Tally, _Copy | None]]] = deque()
        self._count = self._submitted = 0
        self._copy: _Copy | None = None

    @property
    def count(self) -> int:
        return self._count if self._queued else super().count

    def submit(self, sample: Sample, tally: Tally) -> list[Priorities]:
        if not self._queued:
            self._copy = self._copy_weights()
        # Calibration communicates with the other learners, and so does the loop. The loop waits for an update that
        # calibrates, so that the two never communicate at the same time.
        is_awaited = self._submitted < _AWAITED or not self._learner.scales.is_calibrated
        self._count, self._submitted = self.count + 1, self._submitted + 1
        launch = self._learner.stage(sample)
        self._queued.append(self._thread.submit(self._launch, launch, self.algorithm.run_clock.env_steps))
        self.algorithm.run_clock.set(self.algorithm.run_clock.env_steps, self._count)
        return self._collect(0 if is_awaited else _QUEUED, tally)

    def flush(self, tally: Tally) -> list[Priorities]:
        finished = self._collect(0, tally)
        self._learner.algorithm.run_clock.set(self.algorithm.run_clock.env_steps, self._learner.updates)
        return finished + super().flush(tally)

    def pause(self, tally: Tally) -> list[Priorities]:
        """Pass on the learner's warnings without flushing, so that the queued updates keep the device busy."""
        self._learner.warn(tally)
        return []

    def for_runners(self) -> _Copy:
        return self._copy if self._queued and self._copy else super().for_runners()

    def _launch(self, launch: Launch, env_steps: int) -> tuple[list[Priorities], Tally, _Copy | None]:
        self._learner.algorithm.run_clock.set(env_steps, self._learner.updates)
        with self.lock:
            finished = launch(tally := Tally())
        return finished, tally, None if self._learner.updates % _COPY_EVERY else self._copy_weights()

    def _copy_weights(self) -> _Copy:
        return self._learner.updates, self._learner.copy_weights()

    def _collect(self, leave: int, tally: Tally) -> list[Priorities]:
        finished = []
        while len(self._queued) > leave:
            try:
                priorities, counted, copy = self._queued.popleft().result()
            except Exception:
                wait(self._queued)  # so that no queued update changes the learner while it is being saved
                self._queued.clear()
                raise
            finished += priorities
            tally.merge(counted)
            self._copy = copy or self._copy
        return finished
