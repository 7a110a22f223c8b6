"""Reads only the end of a trial's rows, so that an old trial costs a sweep no more than a young one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rlpipe.store.history import Values, lines_backwards, parse_row


class NewRows:
    """Each pass gives the whole lines that no earlier pass has given."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def __iter__(self) -> Iterator[Values]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                yield parse_row(line)


def last_value(path: Path, name: str) -> float | None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in lines_backwards(file):
            if name in (row := parse_row(line, {name}.__contains__)):
                return row[name]
    return None
