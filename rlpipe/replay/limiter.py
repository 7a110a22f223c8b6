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
    lapsed: float = 0  # the credit from `max_samples_per_insert` that the learner had no time to use

    def count(self, inserted: int, sampled: int) -> None:
        """Set the totals of inserted and trained steps.

        When new steps arrive, the learner loses most of the `spare` credit that it has not used. A slow learner's
        credit would otherwise grow without bound.
        """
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
        """How many more steps the learner may train on before it reaches `max_samples_per_insert`."""
        return (self.max_samples_per_insert or 0) * max(0, self.inserted - self.warm_up) - self.sampled - self.lapsed

    @property
    def fragments_first(self) -> bool:
        """Whether the learner takes in the fragments that are ready before it makes another update."""
        return self.samples_per_insert is None or (self.max_samples_per_insert is not None and self.owed <= 0)

    @property
    def may_sample(self) -> bool:
        return self.inserted >= self.warm_up and (self.samples_per_insert is None or max(self.owed, self.spare) > 0)
