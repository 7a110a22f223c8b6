"""Sorts runs into tasks and settings, and ranks the settings."""

import json
import statistics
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
    success_rate: float | None  # the mean over its runs, on a single task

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
    scored_on = [run.task for run in runs]
    task_keys = _telling(scored_on, ["env"], _keys(scored_on))
    names = [_name(task, task_keys) for task in scored_on]
    # evaluation.env has had its say in the task.
    candidates = [key for key in _keys(run.settings for run in runs) if not key.startswith("evaluation.env.")]
    with_task = [run.settings | {"task": name} for run, name in zip(runs, names, strict=True)]
    _, *setting_keys = _telling(with_task, ["task", "algorithm"], candidates)
    tasks: dict[str, Task] = {}
    for run, name in zip(runs, names, strict=True):
        tasks.setdefault(name, {}).setdefault(_name(run.settings, setting_keys), []).append(run)
    return tasks


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """The keys with more than one value. That one algorithm lacks a key of another's is no difference in it."""
    keys = _keys(run.settings for run in runs)
    values = {key: {show(run.settings[key]) for run in runs if key in run.settings} for key in keys}
    return [key for key in values if len(values[key]) > 1 or _is_optional(key, runs)]


def show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def normalised(run: Run) -> float | None:
    """The human-normalised score, on the Atari games that have reference scores."""
    if run.task.get("env.kind") != "atari" or run.score is None:
        return None
    return human_normalised(run.task.get("env.game") or "", run.score)


def tells_success(runs: Iterable[Run]) -> bool:
    """Of a setting's seeds. An environment may speak only when it succeeds, so a silent seed then has a rate of 0."""
    return any(run.progress.tells_success for run in runs)


def success_rate(run: Run, seeds: Iterable[Run]) -> float | None:
    """In the evaluation that gave its score."""
    return run.progress.evaluation.get("success_rate", 0.0) if run.score is not None and tells_success(seeds) else None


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
            _mean_success(tasks[0][setting]) if len(tasks) == 1 else None,
        )
        for setting in order
    ]
    return Ranking(title, unit, standings)


def _mean_success(runs: list[Run]) -> float | None:
    rates = [rate for run in runs if run.counts and (rate := success_rate(run, runs)) is not None]
    return statistics.fmean(rates) if rates else None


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


def _keys(configs: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for config in configs for key in config))


def _is_optional(key: str, runs: Sequence[Run]) -> bool:
    """Whether runs of one algorithm and environment differ in having the key, as with env.kwargs."""
    cases = {(run.settings["algorithm"], run.settings["env"], key in run.settings) for run in runs}
    return len(cases) > len({case[:2] for case in cases})


def _telling(configs: Sequence[Mapping[str, Any]], given: list[str], candidates: list[str]) -> list[str]:
    """`given`, and the candidates that each split some configs which the keys before them leave together."""

    def kinds(keys: list[str]) -> int:
        return len({_name(config, keys) for config in configs})

    keys, count = list(given), kinds(given)
    for key in candidates:
        if (more := kinds([*keys, key])) > count:
            keys, count = [*keys, key], more
    return keys


def _name(config: Mapping[str, Any], keys: list[str]) -> str:
    first, *rest = keys
    return ", ".join([config[first], *(f"{key}={show(config[key])}" for key in rest if key in config)])
