"""Finds the runs below some folders, and reads each as far as it has got."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rlpipe.core import metrics
from rlpipe.core.errors import ConfigError
from rlpipe.runs.history import read_rows, settings_of

Rows = list[dict[str, float]]


@dataclass(frozen=True)
class Run:
    name: str
    seed: Any
    settings: dict[str, Any]
    status: str  # summary.json's, or "unfinished": live or killed
    reason: str
    rows: Rows
    evaluations: Rows  # env_steps, time_s and mean

    @property
    def score(self) -> float | None:
        """The last evaluation. The best of many is a lucky one."""
        return self.evaluations[-1]["mean"] if self.evaluations else None

    @property
    def counts(self) -> bool:
        return self.status != "failed" and self.score is not None

    def last(self, key: str) -> float | None:
        return self.rows[-1].get(key) if self.rows else None

    def curve(self, evaluated: bool, by_time: bool) -> np.ndarray:  # [N, 2]
        if evaluated:
            rows, x, y = self.evaluations, "time_s" if by_time else "env_steps", "mean"
        else:
            rows, x, y = self.rows, metrics.TIME if by_time else metrics.SAMPLED, metrics.RETURN
        points = {row[x]: row[y] for row in rows if x in row and y in row}
        return np.array(sorted(points.items()), float).reshape(-1, 2)

    def time_average(self, key: str) -> float | None:
        """Each row counts for the training time since the row before."""
        spans = np.diff([0, *(row.get(metrics.TIME, 0) for row in self.rows)])
        pairs = [(row[key], span) for row, span in zip(self.rows, spans, strict=True) if key in row and span > 0]
        return float(sum(value * span for value, span in pairs) / sum(span for _, span in pairs)) if pairs else None


def load_runs(folders: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """The runs, each once, and a line for each one that cannot be read."""
    found: dict[Path, dict[str, Any] | None] = {}
    for folder in folders:
        if not folder.is_dir():
            raise ConfigError(f"{folder} is not a folder.\nName the folder of a run or a sweep.")
        below = dict(_find(folder.resolve(), set()))
        if not any(below.values()):
            raise ConfigError(f"{folder} holds no run with a readable config.yaml.\nName a run's or a sweep's folder.")
        found |= below
    root = os.path.commonpath([path.parent for path in found])
    runs, problems = [], []
    for path, config in found.items():
        name = os.path.relpath(path, root)
        try:
            if config is None:
                raise ValueError("its config.yaml cannot be read")
            runs.append(_load(path, name, config))
        except (OSError, ValueError) as error:
            problems.append(f"{name} is left out: {error}")
    if not runs:
        raise ConfigError(f"{problems[0]}.")
    return runs, problems


def _find(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, dict[str, Any] | None]]:
    if folder in seen or not os.access(folder, os.R_OK | os.X_OK):
        return
    seen.add(folder)
    config = _read_config(folder)
    if config or ((folder / "config.yaml").exists() and (folder / "metrics.jsonl").exists()):
        yield folder, config
        return
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            yield from _find(child.resolve(), seen)


def _read_config(folder: Path) -> dict[str, Any] | None:
    try:
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        return config if isinstance(config["algorithm"], dict) and isinstance(config["env"], dict) else None
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return None


def _load(folder: Path, name: str, config: dict[str, Any]) -> Run:
    try:
        summary = dict(json.loads((folder / "summary.json").read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        summary = {}
    rows = read_rows(folder / "metrics.jsonl")
    evaluations = [row for row in read_rows(folder / "evaluations.jsonl", "env_steps") if "mean" in row]
    status, reason = str(summary.get("status", "unfinished")), str(summary.get("reason", ""))
    settings = settings_of(config) | _moved_limits(folder.parent)
    return Run(name, config.get("seed"), settings, status, reason, rows, evaluations or _evaluations(rows))


def _moved_limits(sweep_dir: Path) -> dict[str, float | None]:
    """A sweep's resume skips the trials that ended for another reason. Their old limits must not set them apart."""
    try:
        overrides = json.loads((sweep_dir / "sweep.json").read_bytes())["resume_overrides"]
        pairs = [override.split("=") for override in overrides if override.startswith("stop.")]
        limits = {key: None if text == "null" else float(text) for key, text in pairs}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return {key: int(value) if value and key == "stop.env_steps" else value for key, value in limits.items()}


def _evaluations(rows: Rows) -> Rows:
    """For a folder without evaluations.jsonl. The metrics repeat each evaluation until the next."""
    first: dict[float, dict[str, float]] = {}
    for row in rows:
        if metrics.EVAL_RETURN in row:
            steps = row.get(metrics.EVAL_STEPS, row[metrics.SAMPLED])
            point = first.setdefault(steps, {"env_steps": steps, "time_s": row.get(metrics.TIME, 0)})
            point["mean"] = row[metrics.EVAL_RETURN]
    return list(first.values())
