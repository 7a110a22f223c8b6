"""Reads only the end of a trial's rows, so that an old trial costs a sweep no more than a young one."""

import contextlib
import json
import math
import mmap
from collections.abc import Iterator
from pathlib import Path


class NewRows:
    """Each pass gives the whole lines that no earlier pass has given."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def __iter__(self) -> Iterator[dict[str, float]]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                yield _numbers(line)


def last_value(path: Path, name: str) -> float | None:
    with (
        contextlib.suppress(FileNotFoundError, ValueError),  # an empty file cannot be mapped
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        end = len(data)
        while end > 0:
            start = data.rfind(b"\n", 0, end - 1) + 1
            if (value := _numbers(data[start:end]).get(name)) is not None:
                return value
            end = start
    return None


def _numbers(line: bytes) -> dict[str, float]:
    try:
        items = json.loads(line).items()
    except (ValueError, AttributeError):
        return {}
    return {name: value for name, value in items if isinstance(value, int | float) and math.isfinite(value)}
