"""Where a learner's fragments come from."""

from collections.abc import Callable
from typing import Protocol

from rlpipe.spec.fragment import Fragment, Weights


class FragmentSource(Protocol):
    @property
    def num_healthy(self) -> int:
        """Runners at work for this learner."""

    @property
    def num_dropped(self) -> int:
        """Messages that were malformed or too large."""

    def receive(self, timeout: float, current: Callable[[], Weights], room: int | None) -> Fragment | None:
        """The next fragment, if one comes in time. Runners that are due new weights get `current()`.

        With a `room`, at most so many fragments may be under way, this one included, and each is made with the
        newest weights.
        """

    def close(self) -> None: ...
