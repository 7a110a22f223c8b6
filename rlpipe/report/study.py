"""Sorts runs into tasks and settings, and ranks the settings."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlpipe.envs.atari_scores import human_normalised
from rlpipe.report.runs import Run
from rlpipe.report.statistics import Estimate, Scores, difference, estimate

Task = dict[str, list[Run]]  # one environment's runs, by the name of their setting

FEW_RUNS = 5  # below it, a bootstrap interval is much too narrow


@dataclass(frozen=True)
class Standing:
    setting: str
    runs: list[Run]
    scores: list[float]
    fewest_runs: int  # of it and the leader
    iqm: Estimate
    behind: Estimate | None  # the leader's IQM minus this one; None for the leader

    @property
    def verdict(self) -> str:
        """Whether the leader is clearly ahead of it."""
        if not self.behind:
            return ""
        if not self.behind.interval:
            return "unknown with one run"
        if self.behind.interval[0] <= 0:
            return "no"
        return "yes" if self.fewest_runs >= FEW_RUNS else "perhaps: too few runs"


@dataclass(frozen=True)
class Ranking:
    title: str
    unit: str
    standings: list[Standing]  # best first


def sort_into_tasks(runs: Sequence[Run]) -> dict[str, Task]:
    """Names use as few keys as tell the runs apart.

    Only differences within a task name a setting. So one algorithm stays one setting across tasks, whose tuned
    defaults differ.
    """
    env_keys = [key for key in _keys(runs) if key.startswith("env.")]
    task_keys = ["env", *_telling(runs, ["env"], env_keys)]
    setting_keys = ["algorithm", *_telling(runs, [*task_keys, "algorithm"], _keys(runs))]
    tasks: dict[str, Task] = {}
    for run in runs:
        tasks.setdefault(_name(run, task_keys), {}).setdefault(_name(run, setting_keys), []).append(run)
    return tasks


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """The keys with more than one value. That one algorithm lacks a key of another's is no difference in it."""
    values = {key: {show(run.settings[key]) for run in runs if key in run.settings} for key in _keys(runs)}
    return [key for key in values if len(values[key]) > 1 or _is_optional(key, runs)]


def show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def normalised(run: Run) -> float | None:
    """The human-normalised score, on the Atari games that have reference scores."""
    if run.settings.get("env.kind") != "atari" or run.score is None:
        return None
    return human_normalised(run.settings.get("env.game") or "", run.score)


def rank_task(name: str, task: Task) -> Ranking:
    return _rank(name, "return", [_scores(task)], [task])


def rank_across(tasks: Mapping[str, Task]) -> list[Ranking]:
    """Over the Atari games on the human scale, and over all tasks if there are others."""
    scored = [task for task in tasks.values() if _scores(task)]
    human = [(task, scores) for task in scored if (scores := _human_scores(task))]
    rankings = []
    if human:
        title = f"Atari, {len(human)} game{'s' * (len(human) > 1)}"
        games, scores_by_game = zip(*human, strict=True)
        rankings.append(_rank(title, "human-normalised score", scores_by_game, games))
    if len(scored) > max(1, len(human)):
        unit = "score from each task's worst run (0) to its best (1)"
        rankings.append(_rank(f"All {len(scored)} tasks", unit, [_rescaled(_scores(task)) for task in scored], scored))
    return rankings


def _rank(title: str, unit: str, scores: Sequence[Mapping[str, list[float]]], tasks: Sequence[Task]) -> Ranking:
    """Only a setting with scores on every task takes part."""
    by_setting: dict[str, Scores] = {
        setting: [task[setting] for task in scores] for setting in scores[0] if all(setting in task for task in scores)
    }
    estimates = {setting: estimate(values) for setting, values in by_setting.items()}
    order = sorted(estimates, key=lambda setting: -estimates[setting].value)
    standings = [
        Standing(
            setting,
            [run for task in tasks for run in task[setting] if run.counts],
            [score for task_scores in by_setting[setting] for score in task_scores],
            min(sum(map(len, by_setting[name])) for name in (setting, order[0])),
            estimates[setting],
            difference(by_setting[order[0]], by_setting[setting]) if setting != order[0] else None,
        )
        for setting in order
    ]
    return Ranking(title, unit, standings)


def _scores(task: Task) -> dict[str, list[float]]:
    return _known({setting: [run.score for run in runs if run.counts] for setting, runs in task.items()})


def _human_scores(task: Task) -> dict[str, list[float]]:
    return _known({setting: [normalised(run) for run in runs if run.counts] for setting, runs in task.items()})


def _known(scores: Mapping[str, list[float | None]]) -> dict[str, list[float]]:
    known = {setting: [value for value in values if value is not None] for setting, values in scores.items()}
    return {setting: values for setting, values in known.items() if values}


def _rescaled(scores: Mapping[str, list[float]]) -> dict[str, list[float]]:
    low, high = min(map(min, scores.values())), max(map(max, scores.values()))
    return {name: [(v - low) / (high - low) if high > low else 1.0 for v in values] for name, values in scores.items()}


def _keys(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.settings))


def _is_optional(key: str, runs: Sequence[Run]) -> bool:
    """Whether runs of one algorithm and environment differ in having the key, as with env.kwargs."""
    cases = {(run.settings["algorithm"], run.settings["env"], key in run.settings) for run in runs}
    return len(cases) > len({case[:2] for case in cases})


def _telling(runs: Sequence[Run], given: list[str], candidates: list[str]) -> list[str]:
    """The candidates that each split some runs which the keys before them leave together."""

    def kinds(keys: list[str]) -> int:
        return len({_name(run, keys) for run in runs})

    keys, count = list(given), kinds(given)
    for key in candidates:
        if (more := kinds([*keys, key])) > count:
            keys, count = [*keys, key], more
    return keys[len(given) :]


def _name(run: Run, keys: list[str]) -> str:
    first, *rest = keys
    pairs = [f"{key}={show(run.settings[key])}" for key in rest if key in run.settings]
    return ", ".join([run.settings[first], *pairs])
