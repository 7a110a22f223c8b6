"""Holds the ratio of trained steps to env steps."""

from dataclasses import dataclass

_MOST_STEPS_BEHIND = 64


@dataclass
class RateLimiter:
    """Each env step past the warm-up earns `samples_per_insert` trained steps.

    The learner trains while it is owed any, and takes in experience when it is not. One of the two is
    always allowed, so the sides cannot block each other, and the count is never off by more than one
    fragment's earnings or one batch. Fragments that wait in the transport give the runners their slack.
    """

    samples_per_insert: float | None
    warm_up: int
    inserted: int = 0
    sampled: int = 0
    forgiven: float = 0

    def forgive(self) -> None:
        """Where runners do not wait for the learner, what it has not managed must not pile up as a debt."""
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
