"""Where a learner's updates are launched: in its loop, or on a thread that does nothing else."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from rlpipe.algorithms.base import Algorithm
from rlpipe.learning.learner import Launch, Learner, Priorities
from rlpipe.replay.feed import Sample
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.metrics import Tally

_QUEUED = 10  # batches, which keep the device busy while the loop takes in a fragment or publishes weights
_COPY_EVERY = 8  # updates between two copies of the weights for the runners
_AWAITED = 8  # first updates: a CUDA graph is recorded among them, and no other thread may use the device meanwhile

_Copy = tuple[int, Callable[[], Arrays]]  # the updates behind some weights, and what fetches them


class Updates:
    """After `flush`, and until the next `submit`, the learner is the caller's to read and change.

    Attributes:
        algorithm: The one whose clock the loop sets, and whose settings the feed follows.
        lock: Held while an update is launched, which may check a recorded graph against the module's buffers.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner, self.algorithm = learner, learner.algorithm
        self.lock = threading.Lock()

    @property
    def count(self) -> int:
        """All that were submitted."""
        return self._learner.updates

    def submit(self, sample: Sample, tally: Tally) -> list[Priorities]:
        return self._learner.submit(sample, tally)

    def flush(self, tally: Tally) -> list[Priorities]:
        return self._learner.flush(tally)

    def pause(self, tally: Tally) -> list[Priorities]:
        """Before a report that needs no weights."""
        return self.flush(tally)

    def for_runners(self) -> _Copy:
        return self._learner.updates, self._learner.get_weights


class ThreadedUpdates(Updates):
    """The loop takes in fragments, samples and publishes weights, while another thread keeps the device busy.

    Results are read a fixed number of updates late, so they do not depend on the threads' timing.
    """

    def __init__(self, learner: Learner, algorithm: Algorithm) -> None:
        """`algorithm` is a second one: the learner's holds tensors in place of its settings now and then."""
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
        # Calibration talks to the other learners, as the loop does.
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
        """The queue keeps the device busy until the loop goes on."""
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
                wait(self._queued)  # so that the learner is at rest, for whatever is saved next
                self._queued.clear()
                raise
            finished += priorities
            tally.merge(counted)
            self._copy = copy or self._copy
        return finished
