"""Holds the ratio of trained steps to env steps."""

from dataclasses import dataclass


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

    @property
    def may_sample(self) -> bool:
        if self.samples_per_insert is None:
            return self.inserted >= self.warm_up
        return self.sampled < self.samples_per_insert * (self.inserted - self.warm_up)
