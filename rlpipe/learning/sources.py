"""Where a learner's fragments come from."""

from collections.abc import Callable
from typing import Protocol

from rlpipe.spec.fragment import Fragment, Weights


class FragmentSource(Protocol):
    @property
    def num_healthy(self) -> int:
        """The number of working runners that send to this learner."""

    @property
    def num_dropped(self) -> int:
        """The number of messages that were dropped for being malformed or too large."""

    def receive(self, timeout: float, current: Callable[[], Weights], room: int | None) -> Fragment | None:
        """Return the next fragment, or None if none arrives in time. Runners that are due new weights get `current()`.

        If `room` is not None, at most that many fragments may be outstanding, including the one that is returned, and
        each is collected with the newest weights.
        """

    def close(self) -> None: ...
