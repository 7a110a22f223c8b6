"""Reads what a run has written so far. The run may still be going, or may have been killed in the middle of a line."""

import bisect
import contextlib
import io
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import TypeAdapter

from rlpipe.spec import metrics

Values = dict[str, float]  # the finite numbers of a row

_BLOCK_BYTES = 1 << 16
_JSON: TypeAdapter[Any] = TypeAdapter(Any)
# These keys say where a run executes and how it is recorded. Runs that differ only in them count as seeds of the same
# setting.
_NOT_SETTINGS = (
    *("seed", "run_dir", "work_dir", "logger", "checkpoint", "sweep", "profile"),
    *("cluster.address", "cluster.timeout_s", "cluster.placement_timeout_s", "cluster.max_restarts"),
    *(
        "env.info_keys",
        "env.final_info_keys",
        "env.threaded",
        "cluster.fit_to_env",
        "env.max_restarts",
        "transport.url",
        "transport.name",
    ),
)
# `settings_of` drops these keys while they are unset, false or 0.
_OFF = (
    *("stop.updates", "network.freeze", "algorithm.squash_means", "env.action_bounds"),
    *("fine_tuning.hold_steps", "fine_tuning.ramp_steps"),
)


def rows_backwards(
    path: Path, step_key: str = metrics.SAMPLED, wanted: Callable[[str], bool] | None = None
) -> Iterator[Values]:
    """Yield the rows, newest first. `wanted` selects the columns.

    A row is skipped if a later row has a lower step count, which means that a resume went back to before it.
    """
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        later = math.inf
        for line in lines_backwards(file):
            if step_key in (row := parse_row(line, wanted)) and row[step_key] <= later:
                later = row[step_key]
                yield row


def rows_since(path: Path, timestamp: float, size: int, most: int) -> tuple[Values, list[Values]]:
    """Return the last row up to `timestamp`, and the rows after it, from the first `size` bytes of a metrics.jsonl.

    If more than `most` rows follow, up to `most` evenly spaced ones are returned, including the first and the last. The
    rows are found by seeking, so the whole file is never read.
    """
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:

        def rows_from(offset: int) -> Iterator[Values]:
            file.seek(max(0, offset - 1))
            if offset:
                file.readline()
            while file.tell() < size and (line := file.readline()):
                if metrics.TIMESTAMP in (row := parse_row(line)) and metrics.SAMPLED in row:
                    yield row

        def row_at(offset: int) -> Values:
            return next(rows_from(offset), {})

        start = bisect.bisect(range(size), timestamp, key=lambda at: row_at(at).get(metrics.TIMESTAMP, math.inf))
        rows = list(itertools.islice(rows_from(start), most + 1))
        if len(rows) > most:
            last = bisect.bisect(range(size), False, key=lambda at: not row_at(at)) - 1
            picked = (row_at(start + (last - start) * number // (most - 1)) for number in range(most))
            rows = [row for row, _ in itertools.groupby(picked)]  # a long line may be hit twice
        return row_at(start - 1) if start else {}, rows
    return {}, []


def lines_backwards(file: BinaryIO) -> Iterator[bytes]:
    """Yield the lines from last to first. Each has its newline, except perhaps the file's last line.

    This does not use mmap, because mapped pages count towards the process's memory.
    """
    end, rest = file.seek(0, os.SEEK_END), b""
    while end:
        start = file.seek(max(0, end - max(_BLOCK_BYTES, len(rest))))  # the reads double within a very long line
        rest, *lines = io.BytesIO(file.read(end - start) + rest).readlines() or [b""]
        yield from reversed(lines)
        end = start
    if rest:
        yield rest


def parse_row(line: bytes, wanted: Callable[[str], bool] | None = None) -> Values:
    """Return the finite numbers in a line of JSON, or an empty dict if the line is damaged."""
    try:
        try:
            row = _JSON.validate_json(line)  # about twice as fast as json
        except ValueError:
            row = json.loads(line)  # unlike pydantic, json accepts a name that is not valid Unicode
        names = filter(wanted, row.keys()) if wanted else row.keys()
        return {name: value for name in names if isinstance(value := row[name], (float, int)) and math.isfinite(value)}
    except (ValueError, AttributeError, OverflowError, RecursionError):
        return {}


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that affect a run's result, apart from its seed, by dotted key.

    The keys `algorithm` and `env` hold short names.
    """
    env, target = config["env"], str(config["algorithm"].get("_target_", "unknown"))
    names: dict[str, Any] = {
        "algorithm": "RLlib-" * target.startswith("rlpipe.interop.") + target.rpartition(".")[2],
        "env": str(env.get("id") or env.get("_target_") or f"{env.get('kind')}/{env.get('game')}"),
    }
    settings: dict[str, Any] = names | _flatten(config, "")
    if env.get("kind") == "none":
        settings["env"] = str(settings.get("data.path"))
    # Drop the keys of features that are off, so that the run matches older runs whose configs lack those keys.
    unused = ("data.",) * (not settings.get("data.path")) + tuple(key for key in _OFF if not settings.get(key))
    settings = {key: value for key, value in settings.items() if not key.startswith(unused)}
    # The evaluation interval can depend on the budget, which a resume may extend. Compare the usual interval instead,
    # so that an extended run still matches the other seeds.
    if usual := settings.pop("evaluation.usual_every_env_steps", None):
        settings["evaluation.every_env_steps"] = usual
    # Compare callbacks by class name, so that it does not matter whether they were given by path or as objects. Drop an
    # empty list, so that the run matches older runs whose configs lack the key.
    if callbacks := settings.pop("callbacks", None):
        settings["callbacks"] = [each | {"_target_": str(each["_target_"]).rpartition(".")[2]} for each in callbacks]
    return settings


def _flatten(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if (key := f"{prefix}{name}") not in _NOT_SETTINGS:
            flat |= _flatten(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat
