"""The rate limiter, which keeps the ratio of trained steps to env steps constant."""

from dataclasses import dataclass

_MOST_STEPS_BEHIND = 64


@dataclass
class RateLimiter:
    """Each env step after the warm-up gives the learner credit for `samples_per_insert` trained steps.

    The learner trains while it has credit (`owed`), and takes in a fragment when it has none. One of the two is always
    allowed, so the learner and the runners cannot deadlock. The trained steps never deviate from the ratio by more than
    one batch, or one fragment's credit. Fragments that are queued in the transport let the runners work a little ahead.

    With `max_samples_per_insert`, a learner that has used its credit may go on while no fragment is ready, up to that
    higher ratio.
    """

    samples_per_insert: float | None
    warm_up: int
    max_samples_per_insert: float | None = None
    inserted: int = 0
    sampled: int = 0
    lapsed: float = 0  # the part of the higher ratio's credit that the learner had no time to use

    def count(self, inserted: int, sampled: int) -> None:
        """Take in the totals. When new steps come, old spare credit lapses, or it would grow without bound."""
        self.sampled = sampled
        if inserted > self.inserted:
            self.lapsed += max(0, self.spare - (self.max_samples_per_insert or 0) * _MOST_STEPS_BEHIND)
        self.inserted = inserted

    def restore(self, inserted: int, owed: float) -> None:
        """Continue from a checkpoint with its credit, so that a changed ratio applies only to future steps."""
        self.inserted = inserted
        self.sampled = round(self.earned - owed)
        self.lapsed += self.spare

    @property
    def earned(self) -> float:
        return (self.samples_per_insert or 0) * max(0, self.inserted - self.warm_up)

    @property
    def owed(self) -> float:
        return 0 if self.samples_per_insert is None else self.earned - self.sampled

    @property
    def spare(self) -> float:
        """How many more steps the higher ratio allows the learner to train on."""
        return (self.max_samples_per_insert or 0) * max(0, self.inserted - self.warm_up) - self.sampled - self.lapsed

    @property
    def fragments_first(self) -> bool:
        """Whether the learner takes in the fragments that are ready before it makes another update."""
        return self.samples_per_insert is None or (self.max_samples_per_insert is not None and self.owed <= 0)

    @property
    def may_sample(self) -> bool:
        return self.inserted >= self.warm_up and (self.samples_per_insert is None or max(self.owed, self.spare) > 0)
