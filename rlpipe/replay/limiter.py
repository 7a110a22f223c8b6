"""The rate limiter, which keeps the ratio of trained steps to env steps constant."""

from dataclasses import dataclass

_MOST_STEPS_BEHIND = 64


@dataclass
class RateLimiter:
    """Each env step after the warm-up gives the learner credit for `samples_per_insert` trained steps.

    The learner trains while it has credit (`owed`), and takes in a fragment when it has none. One of the two is always
    allowed, so the learner and the runners cannot deadlock. The trained steps never deviate from the ratio by more than
    one batch, or one fragment's credit. Fragments that are queued in the transport let the runners work a little ahead.
    """

    samples_per_insert: float | None
    warm_up: int
    inserted: int = 0
    sampled: int = 0
    forgiven: float = 0

    def forgive(self) -> None:
        """Cap the learner's credit. If runners do not wait for a slow learner, it would grow without bound."""
        self.forgiven += max(0, self.owed - (self.samples_per_insert or 0) * _MOST_STEPS_BEHIND)

    @property
    def earned(self) -> float:
        return (self.samples_per_insert or 0) * max(0, self.inserted - self.warm_up)

    @property
    def owed(self) -> float:
        return 0 if self.samples_per_insert is None else self.earned - self.sampled - self.forgiven

    @property
    def may_sample(self) -> bool:
        return self.inserted >= self.warm_up and (self.samples_per_insert is None or self.owed > 0)
