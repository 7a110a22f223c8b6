"""Reads what a run has written so far. It may be live, or may have been killed in the middle of a line."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlpipe.core import metrics

# Where a run lives and how it is recorded. Runs that differ only in these are seeds of one setting.
_NOT_SETTINGS = (
    *("seed", "run_dir", "work_dir", "logger", "checkpoint", "sweep", "profile"),
    *("cluster.address", "cluster.timeout_s", "cluster.placement_timeout_s", "cluster.max_restarts"),
    *("env.info_keys", "env.threaded", "cluster.fit_to_env", "env.max_restarts", "transport.url", "transport.name"),
)


def read_rows(path: Path, step_key: str = metrics.SAMPLED, size: int = -1) -> list[dict[str, float]]:
    """The finite numbers of each whole line in the first `size` bytes, without the rows that a resume went back on."""
    try:
        with path.open("rb") as file:
            lines = file.read(size).splitlines()
    except FileNotFoundError:
        return []
    rows: list[dict[str, float]] = []
    for line in lines:
        try:
            items = json.loads(line).items()
        except (ValueError, AttributeError):
            continue
        row = {name: value for name, value in items if isinstance(value, int | float) and math.isfinite(value)}
        if step_key in row:
            while rows and rows[-1][step_key] > row[step_key]:
                rows.pop()
            rows.append(row)
    return rows


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """What shapes a run's result, apart from its seed, by dotted key. `algorithm` and `env` hold short names."""
    env, target = config["env"], str(config["algorithm"].get("_target_", "unknown"))
    names: dict[str, Any] = {
        "algorithm": "RLlib-" * target.startswith("rlpipe.interop.") + target.rpartition(".")[2],
        "env": str(env.get("id") or env.get("_target_") or f"{env.get('kind')}/{env.get('game')}"),
    }
    settings: dict[str, Any] = names | _flatten(config, "")
    # A callback is the same by its path or as an object, and runs from before the key existed had none.
    if callbacks := settings.pop("callbacks", None):
        settings["callbacks"] = [each | {"_target_": str(each["_target_"]).rpartition(".")[2]} for each in callbacks]
    return settings


def _flatten(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if (key := f"{prefix}{name}") not in _NOT_SETTINGS:
            flat |= _flatten(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat
