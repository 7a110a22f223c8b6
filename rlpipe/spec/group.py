"""The collective operations through which a learner communicates with the run's other learners."""

from typing import Any


class Group:
    """A group of one learner. In the subclasses for larger groups, all must make the same calls in the same order."""

    rank = 0
    size = 1

    def gather(self, values: list[float]) -> list[list[float]]:
        """Every learner's `values`, by rank."""
        return [values]

    def all_reduce(self, tensor: Any) -> None:
        """Replace a tensor by its sum over the learners."""
