"""Where a worker's time goes, for `profile=true`."""

import time

from rlpipe.spec.metrics import PROFILE_PREFIX, Tally


class Stopwatch:
    """Each call of `lap` adds the time since the previous call to the total for a name."""

    def __init__(self, enabled: bool, *names: str) -> None:
        self._enabled = enabled
        self._spent = dict.fromkeys(names, 0.0)
        self._last: float | None = None

    def lap(self, name: str) -> None:
        if self._enabled:
            now = time.perf_counter()
            self._spent[name] += now - (self._last or now)
            self._last = now

    def report(self, tally: Tally) -> None:
        """Add each name's share of the time since the last report."""
        if self._enabled:
            total = sum(self._spent.values())
            for name, seconds in self._spent.items():
                tally.add(PROFILE_PREFIX + name, seconds, total)
            self._spent = dict.fromkeys(self._spent, 0.0)
