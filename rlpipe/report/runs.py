"""Finds the runs below some folders and reads them, whether or not they have finished."""

import itertools
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from rlpipe.report.credentials import Credentials
from rlpipe.report.population import History, read_member
from rlpipe.report.progress import Progress, column_of, read_progress
from rlpipe.report.statistics import Interval
from rlpipe.spec.config import EvaluationConfig
from rlpipe.spec.env_config import EnvConfig, changed_env
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.reports import Score
from rlpipe.spec.section import Section
from rlpipe.store import remote
from rlpipe.store.buckets import Store, is_url
from rlpipe.store.history import settings_of
from rlpipe.store.migration import fill_in

_FILES = ("config.yaml", "summary.json", "sweep.json", "metrics.jsonl", "evaluations.jsonl")
_LARGE_BYTES = 2**23
# These keys change how the agent interacts with the environment, but not the task. So they are compared as settings.
_NOT_OF_THE_TASK = (
    "env.action_mask",
    "env.action_bounds",
    "env.factored_actions",
    "env.image_stacks",
    "env.float64",
    "env.pool_size",
    "env.pool_share",
    "env.policies",
    "env.global_state",
    "env.max_agents",
    "env.max_copies",
)


@dataclass(frozen=True)
class Run:
    name: str
    seed: Any
    settings: dict[str, Any]
    task: dict[str, Any]  # the environment that it is evaluated on, and what is measured there
    status: str  # the status in summary.json, or "unfinished" if the run is live or was killed
    reason: str
    progress: Progress
    history: History = field(default_factory=dict)  # empty unless the run is a member of a population
    # The best policy's score on fresh episodes, from summary.json. It is None if that file has no score.
    fresh: Score | None = None

    @property
    def metric(self) -> str:
        """The name of the quantity that the run's score measures."""
        return str(self.task["evaluation.metric"])

    @property
    def sign(self) -> int:
        """The factor to multiply the score by, so that a higher value is always better."""
        return -1 if self.task["evaluation.mode"] == "min" else 1

    @property
    def score(self) -> float | None:
        """The best policy's score on fresh episodes or, without one, the last evaluation.

        We never use the best evaluation, because the maximum of many noisy values is biased upwards.
        """
        if self.fresh:
            return self.fresh.mean
        return self.progress.evaluation.get("mean") if self.metric == "return" else self.last(column_of(self.metric))

    @property
    def interval(self) -> Interval | None:
        return (self.fresh.low, self.fresh.high) if self.fresh else None

    @property
    def counts(self) -> bool:
        return self.status != "failed" and self.score is not None

    @property
    def held_out(self) -> dict[str, Any]:
        """The settings in which the evaluation environment differs from the training environment."""
        return {key: value for key, value in self.task.items() if self.settings.get(key) != value}

    @property
    def has_teams(self) -> bool:
        """Whether its game has opposing teams, and is not played as self-play."""
        teams = self.task.get("env.teams")
        return isinstance(teams, list) and len(teams) > 1 and not self.task.get("env.self_play")

    @property
    def is_stochastic(self) -> bool:
        return bool(self.settings.get("evaluation.stochastic"))

    def last(self, key: str) -> float | None:
        return self.progress.last.get(key)


def load_runs(places: Sequence[str | Path]) -> tuple[list[Run], list[str]]:
    """Return the runs below the folders or URLs, without duplicates, and a message for each run that cannot be read."""
    found: dict[str, tuple[Path, dict[str, Any] | None]] = {}  # by path or URL
    for place in places:
        url = str(place).rstrip("/") if is_url(place) else None
        folder = (_download(url) if url else Path(place).expanduser()).resolve()
        if not folder.is_dir():
            raise ConfigError(f"{place} is not a folder.\nName the folder of a run or a sweep.")
        below = dict(_find(folder, set()))
        if not any(below.values()):
            raise ConfigError(f"{place} holds no run with a readable config.yaml.\nName a run's or a sweep's folder.")
        for path, config in below.items():
            found.setdefault(url + str(path).removeprefix(str(folder)) if url else str(path), (path, config))
    runs, problems, credentials = [], [], Credentials()
    for name, (path, config) in zip(_short_names(list(found)), found.values(), strict=True):
        try:
            if config is None:
                raise ValueError("its config.yaml cannot be read")
            runs.append(_load(path, name, config, credentials))
        except (OSError, ValueError) as error:
            problems.append(f"{name} is left out: {error}")
    hide = credentials.hide_in_text
    runs = [replace(run, name=hide(run.name), reason=hide(run.reason)) for run in runs]
    problems = list(map(hide, problems))
    if not runs:
        raise ConfigError(f"{problems[0]}.")
    return runs, problems


def _download(url: str) -> Path:
    """Download only the files that a report reads, and no checkpoints or videos."""
    with remote.reaching(url):
        listed = Store(url).sizes()
    sizes = {name: size for name, size in listed.items() if Path(name).name in _FILES and remote.is_mirrored(name)}
    small = [name for name, size in sizes.items() if size < _LARGE_BYTES]
    folder = remote.local_copy(url, "config.yaml", *small)  # without any names, it would copy everything
    for name in sizes.keys() - small:  # one by one, since each takes a large buffer
        remote.download(f"{url}/{name}".rpartition("/")[0], (folder / name).parent, Path(name).name)
    return folder


def _short_names(places: list[str]) -> list[str]:
    """The paths without the leading folder or bucket that they all share."""
    parts = [place.split("/") for place in places]
    levels = zip(*(each[:-1] for each in parts), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(each[shared:]) for each in parts]


def _find(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, dict[str, Any] | None]]:
    if folder in seen or not os.access(folder, os.R_OK | os.X_OK):
        return
    seen.add(folder)
    config = _read_config(folder)
    has_begun = (folder / "config.yaml").exists() and (folder / "metrics.jsonl").exists()
    if has_begun or (config and "work_dir" in config):  # a project's own config.yaml is no run
        yield folder, config
        return
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            yield from _find(child.resolve(), seen)


def _read_config(folder: Path) -> dict[str, Any] | None:
    try:
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        return config if isinstance(config["algorithm"], dict) and isinstance(config["env"], dict) else None
    except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError):
        return None


def _load(folder: Path, name: str, config: dict[str, Any], credentials: Credentials) -> Run:
    try:
        summary = dict(json.loads((folder / "summary.json").read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        summary = {}
    status, reason = str(summary.get("status", "unfinished")), str(summary.get("reason", ""))
    first, history = read_member(folder)
    config = credentials.hide_in_config(config)
    try:
        fill_in(config)
        # Fill in the defaults, so that a run saved before a key existed has the same task as one that uses its default.
        env = _defaults(EnvConfig) | config["env"]
        evaluation = _defaults(EvaluationConfig) | config.get("evaluation", {})
        settings = settings_of(config | {"env": env, "evaluation": evaluation}) | _moved_limits(folder.parent)
        task = _task(env, evaluation["env"]) | ({"env": settings["env"]} if env.get("kind") == "none" else {})
        task |= {f"evaluation.{key}": evaluation[key] for key in ("metric", "mode")}
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError("its config.yaml cannot be read") from error
    for key in first.keys() & settings.keys():
        settings[key] = credentials.hide_in_setting(key, first[key])
    progress = read_progress(folder, evaluation["metric"])
    return Run(name, config.get("seed"), settings, task, status, reason, progress, history, _score(summary))


def _score(summary: dict[str, Any]) -> Score | None:
    try:
        score = Score.from_summary(summary)
        return score if score and all(map(math.isfinite, (score.mean, score.low, score.high))) else None
    except (KeyError, TypeError) as error:
        raise ValueError("the score in its summary.json cannot be read") from error


def _defaults(section: type[Section]) -> dict[str, Any]:
    fields = section.model_fields.items()
    return {each.alias or name: each.default for name, each in fields if not each.is_required()}


def _task(env: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    played = {key: value for key, value in changed_env(env, changes).items() if f"env.{key}" not in _NOT_OF_THE_TASK}
    return {key: value for key, value in settings_of({"algorithm": {}, "env": played}).items() if key != "algorithm"}


def _moved_limits(sweep_dir: Path) -> dict[str, float | None]:
    """The `stop` limits that a resume of the sweep has changed.

    A resume skips the trials that had already ended for another reason, so those keep the old limits. Without this
    correction they would look like a different setting.
    """
    try:
        overrides = json.loads((sweep_dir / "sweep.json").read_bytes())["resume_overrides"]
        pairs = [override.split("=") for override in overrides if override.startswith("stop.")]
        limits = {key: None if text == "null" else float(text) for key, text in pairs}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return {key: int(value) if value and key == "stop.env_steps" else value for key, value in limits.items()}
