"""Sorts runs into tasks and settings, and ranks the settings."""

import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlpipe.report.runs import Run
from rlpipe.report.statistics import Estimate, Scores, difference, estimate
from rlpipe.sources.atari_scores import human_normalised

Task = dict[str, list[Run]]  # one environment's runs, by the name of their setting

FEW_RUNS = 5  # with fewer runs than this, a bootstrap interval is much too narrow


@dataclass(frozen=True)
class Standing:
    setting: str
    runs: list[Run]
    scores: list[float]
    fewest_runs: int  # the smaller of its own and the leader's number of runs
    iqm: Estimate
    behind: Estimate | None  # how far the leader's IQM is ahead of this one; None for the leader
    overlaps_leader: bool
    success_rate: float | None  # the mean over its runs, on a single task

    @property
    def verdict(self) -> str:
        """Whether the leader is clearly ahead of it."""
        if not self.behind:
            return ""
        if self.overlaps_leader or (self.behind.interval and self.behind.interval[0] <= 0):
            return "no"
        if not self.behind.interval:
            return "unknown with one run"
        return "yes" if self.fewest_runs >= FEW_RUNS else "perhaps: too few runs"


@dataclass(frozen=True)
class Ranking:
    title: str
    unit: str
    standings: list[Standing]  # best first
    sign: int = 1  # -1 if a lower score is better

    @property
    def conclusion(self) -> str | None:
        verdicts = [standing.verdict for standing in self.standings[1:]]
        if not verdicts:
            return None
        if close := verdicts.count("no"):
            return f"No clear winner: the first setting is within the noise of {close} other{'s' * (close > 1)}."
        if set(verdicts) == {"yes"}:
            return "The first setting is clearly ahead of all others."
        return "The first setting leads, but there are too few seeds to call it the winner."


def sort_into_tasks(runs: Sequence[Run]) -> dict[str, Task]:
    """Group the runs by task and then by setting, and give each a name.

    A name lists every key in which its runs differ from comparable runs, since any of those keys may explain a score.

    Only differences within a task count towards a setting's name. So one algorithm stays one setting across tasks, even
    if its tuned defaults differ between them.
    """
    scored_on = [run.task for run in runs]
    task_names = _names(scored_on, ["env"], _keys(scored_on))
    # The keys under evaluation.env are already part of the task.
    candidates = [key for key in _keys(run.settings for run in runs) if not key.startswith("evaluation.env.")]
    with_task = [run.settings | {"task": name} for run, name in zip(runs, task_names, strict=True)]
    tasks: dict[str, Task] = {}
    for run, task, setting in zip(runs, task_names, _names(with_task, ["task", "algorithm"], candidates), strict=True):
        tasks.setdefault(task, {}).setdefault(setting, []).append(run)
    return tasks


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """The keys that have more than one value. A key does not count merely because another algorithm lacks it."""
    keys = _keys(run.settings for run in runs)
    values = {key: {show(run.settings[key]) for run in runs if key in run.settings} for key in keys}
    return [key for key in values if len(values[key]) > 1 or _is_optional(key, runs)]


def searched_keys(runs: Sequence[Run]) -> list[str]:
    """The keys to plot for one task: `algorithm` if it varies, and each key that varies within an algorithm."""
    groups = _grouped([run.settings for run in runs], ["algorithm"]).values()
    keys = [key for key in _keys(run.settings for run in runs) if not key.startswith("evaluation.env.")]
    return ["algorithm"] * (len(groups) > 1) + [key for key in keys if any(_varies(key, group) for group in groups)]


def show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def normalised(run: Run) -> float | None:
    """The human-normalised score, on the Atari games that have reference scores."""
    if run.task.get("env.kind") != "atari" or (run.metric, run.sign) != ("return", 1) or run.score is None:
        return None
    return human_normalised(run.task.get("env.game") or "", run.score)


def tells_success(runs: Iterable[Run]) -> bool:
    """Whether any of a setting's seeds reported success.

    An environment may report only its successes, so the seeds that reported nothing then have a success rate of 0.
    """
    return any(run.progress.tells_success for run in runs)


def success_rate(run: Run, seeds: Iterable[Run]) -> float | None:
    """The success rate in the run's last evaluation, or None if no seed of its setting reported one."""
    return run.progress.evaluation.get("success_rate", 0.0) if run.score is not None and tells_success(seeds) else None


def rank_task(name: str, task: Task) -> Ranking:
    run = _any_run(task)
    unit = run.metric.replace("success_rate", "success rate") + " (lower is better)" * (run.sign < 0)
    return _rank(name, unit, [_scores(task)], [task], run)


def rank_across(tasks: Mapping[str, Task]) -> list[Ranking]:
    """Rank the settings across the Atari games by human-normalised score, and across all tasks if there are others."""
    scored = [task for task in tasks.values() if _scores(task)]
    human = [(task, scores) for task in scored if (scores := _human_scores(task))]
    rankings = []
    if human:
        title = f"Atari, {len(human)} game{'s' * (len(human) > 1)}"
        games, scores_by_game = zip(*human, strict=True)
        rankings.append(_rank(title, "human-normalised score", scores_by_game, games))
    if len(scored) > max(1, len(human)):
        unit = "score from each task's worst run (0) to its best (1)"
        rankings.append(_rank(f"All {len(scored)} tasks", unit, [_rescaled(task) for task in scored], scored))
    return rankings


def _rank(
    title: str, unit: str, scores: Sequence[Mapping[str, list[float]]], tasks: Sequence[Task], like: Run | None = None
) -> Ranking:
    """Rank the settings that have scores on every task.

    Pass one of the runs as `like` if the scores are raw, and not normalised. Its sign then says which direction is
    better, and the intervals are widened by the noise of the runs' episodes.
    """
    by_setting: dict[str, Scores] = {
        setting: [task[setting] for task in scores] for setting in scores[0] if all(setting in task for task in scores)
    }
    runs = {setting: [run for task in tasks for run in task[setting] if run.counts] for setting in by_setting}
    estimates = {
        setting: estimate(values).widened([Estimate(run.score or 0, run.interval) for run in runs[setting] if like])
        for setting, values in by_setting.items()
    }
    sign = like.sign if like else 1
    order = sorted(estimates, key=lambda setting: -sign * estimates[setting].value)
    standings = [
        Standing(
            setting,
            runs[setting],
            [score for task_scores in by_setting[setting] for score in task_scores],
            min(sum(map(len, by_setting[name])) for name in (setting, order[0])),
            estimates[setting],
            difference(*[by_setting[order[0]], by_setting[setting]][::sign]) if setting != order[0] else None,
            estimates[setting].overlaps(estimates[order[0]]),
            _mean_success(tasks[0][setting]) if len(tasks) == 1 else None,
        )
        for setting in order
    ]
    return Ranking(title, unit, standings, sign)


def _any_run(task: Task) -> Run:
    return next(iter(task.values()))[0]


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


def _rescaled(task: Task) -> dict[str, list[float]]:
    scores = {name: [_any_run(task).sign * value for value in values] for name, values in _scores(task).items()}
    low, high = min(map(min, scores.values())), max(map(max, scores.values()))
    return {name: [(v - low) / (high - low) if high > low else 1.0 for v in values] for name, values in scores.items()}


def _keys(configs: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for config in configs for key in config))


def _is_optional(key: str, runs: Sequence[Run]) -> bool:
    """Whether runs of one algorithm and environment differ in having the key, as with env.kwargs."""
    cases = {(run.settings["algorithm"], run.settings["env"], key in run.settings) for run in runs}
    return len(cases) > len({case[:2] for case in cases})


def _names(configs: Sequence[Mapping[str, Any]], given: list[str], candidates: list[str]) -> list[str]:
    """Name each config by its value of the last `given` key, followed by the keys that vary among its peers.

    Peers are configs that agree in all `given` keys. The keys that suffice to tell peers apart come first, since a
    figure may truncate a long label.
    """
    keys = _telling(configs, given, candidates)[len(given) - 1 :]
    peers, alike = _grouped(configs, given), _grouped(configs, keys)
    varied: dict[str, set[str]] = {}
    for group in peers.values():
        varied.setdefault(group[0][keys[0]], set()).update(key for key in candidates if _varies(key, group))
    names = {}
    for name, group in alike.items():  # leave out keys tuned for each task, which would split one setting
        further = [key for key in candidates if key in varied[group[0][keys[0]]] and not _varies(key, group)]
        names[name] = _name(group[0], list(dict.fromkeys([*keys, *further])))
    return [names[_name(config, keys)] for config in configs]


def _grouped(configs: Sequence[Mapping[str, Any]], keys: list[str]) -> dict[str, list[Mapping[str, Any]]]:
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for config in configs:
        groups.setdefault(_name(config, keys), []).append(config)
    return groups


def _varies(key: str, configs: Sequence[Mapping[str, Any]]) -> bool:
    return len({show(config[key]) if key in config else None for config in configs}) > 1


def _telling(configs: Sequence[Mapping[str, Any]], given: list[str], candidates: list[str]) -> list[str]:
    """`given`, plus each candidate key that tells apart some configs that the keys before it do not."""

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
