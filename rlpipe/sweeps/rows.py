"""Reads only the end of a trial's JSON-lines files, so that the cost does not grow with the trial's length."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rlpipe.store.history import Values, lines_backwards, parse_row


class NewRows:
    """Iterating gives the complete rows that have been appended to the file since the previous iteration."""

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
