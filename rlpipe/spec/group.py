"""The learners of a run, as one of them sees the rest."""

from typing import Any


class Group:
    """A lone learner. In a larger group, every member must make the same calls in the same order."""

    rank = 0
    size = 1

    def gather(self, values: list[float]) -> list[list[float]]:
        """Every learner's `values`, by rank."""
        return [values]

    def all_reduce(self, tensor: Any) -> None:
        """Replace a tensor by its sum over the learners."""
