"""Runs population-based training in rounds. Each member is an ordinary run, which every round resumes."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from rlpipe.config.compose import key_of
from rlpipe.config.preflight import first_difference
from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.spec.job import Job
from rlpipe.spec.section import parse, takes_schedule
from rlpipe.spec.variables import hiding
from rlpipe.store.checkpoints import take_over
from rlpipe.store.folder import RunFolder
from rlpipe.store.lineage import Rounds, Takeover
from rlpipe.sweeps import pbt
from rlpipe.sweeps.config import SCORE
from rlpipe.sweeps.console import PopulationConsole
from rlpipe.sweeps.folder import SweepFolder
from rlpipe.sweeps.jobs import Jobs
from rlpipe.sweeps.record import Sweep, TrialRecord
from rlpipe.sweeps.space import Axis, Interval, Point
from rlpipe.sweeps.trials import SweepTrials

_AUTO_ROUNDS, _MOST_ROUNDS = 10, 1000


def plan_rounds(sweep: Sweep, samples: list[Job]) -> None:
    """Set `sweep.rounds`, or raise ConfigError. `samples` are the jobs that `Jobs.check_new` returned."""
    if not (total := samples[0].config.budget):
        raise ConfigError(f"sweep=pbt needs a budget to divide into rounds.\nSet stop.{sweep.clock}.")
    if samples[0].workers:
        raise ConfigError(
            "sweep=pbt copies weights between members, which an RLlib baseline does not support.\n"
            "Use one of rlpipe's algorithms."
        )
    kept = sweep.rounds.interval_env_steps if sweep.rounds else math.ceil(total / _AUTO_ROUNDS)
    interval = sweep.config.interval_env_steps or kept
    if not 1 < total / interval <= _MOST_ROUNDS:
        raise ConfigError(
            f"sweep.interval_env_steps={interval} makes {math.ceil(total / interval):,} of the 2 to {_MOST_ROUNDS:,} "
            f"rounds that a population can have.\nChange it, or stop.{sweep.clock}."
        )
    if sweep.rounds:
        sweep.rounds.interval_env_steps = interval
        return
    _check_shapes(sweep, samples)
    perturbed = [axis.key for axis in sweep.axes if _can_perturb(axis, samples[0])]
    sweep.rounds = Rounds(interval_env_steps=interval, until=interval, perturbed=perturbed)


def hand_over(sweep: Sweep, folder: SweepFolder) -> None:
    """Copy the weights for the latest round's takeovers.

    This is safe to repeat after a crash, because no member trains until sweep.json records that the copying is done.
    """
    if not (sweep.rounds and sweep.rounds.is_handing_over):
        return
    newest = max(takeover.env_steps for trial in sweep.trials for takeover in trial.takeovers)
    for trial in sweep.trials:
        if trial.takeovers and trial.takeovers[-1].env_steps == newest:
            try:
                is_done = take_over(
                    f"{folder.run_dir}/{trial.name}", f"{folder.run_dir}/{trial.takeovers[-1].source}", newest
                )
            except OSError as error:
                raise RunError(
                    f"{trial.name} could not copy another member's weights: {error}.\nGo on with rlpipe resume."
                ) from error
            if not is_done:  # the member never started, so it has no checkpoint to replace
                trial.takeovers.pop()
    sweep.rounds.is_handing_over = False
    folder.save(sweep)


class Population(SweepTrials):
    console: PopulationConsole

    def __init__(self, sweep: Sweep, folder: SweepFolder, jobs: Jobs, sample: Job) -> None:
        super().__init__(sweep, folder, jobs)
        assert sweep.rounds and sample.config.budget
        self._rounds, self._sample, self._total = sweep.rounds, sample, sample.config.budget
        self.console = PopulationConsole(sweep, folder.run_dir, folder.path, self.outcomes)
        self.console.lr_factor = sample.config.algorithm.get("lr_factor", 1)

    def next_round(self) -> bool:
        """Decide the takeovers and queue the next round. Return False if the population has finished.

        If any member stopped for a reason other than the round's end, such as its time limit, the whole population
        stops.
        """
        sweep, rounds = self._sweep, self._rounds
        reasons = {outcome.reason for outcome in self.outcomes.values() if outcome.status == "finished"}
        is_cut_short = self.num_left or any(
            outcome.status not in ("finished", "failed") for outcome in self.outcomes.values()
        )
        if self._interrupted or is_cut_short or reasons != {f"stop.{sweep.clock}"} or rounds.until >= self._total:
            return False
        if self._has_met_goal():
            return False
        members, rng = (
            {trial.name: trial for trial in sweep.trials},
            np.random.default_rng([sweep.config.seed, rounds.until]),
        )
        values = self._values(rng)
        if self._interrupted:
            return False
        fitness = {name: sweep.config.sign * values[name] if name in values else None for name in members}
        for weak, strong in pbt.exploit(fitness, rng):
            setting, own = self._perturbed(members[strong], rng), self.outcomes[weak].env_steps
            takeover = Takeover(env_steps=rounds.until, source=strong, setting=setting, own_env_steps=own)
            members[weak].takeovers.append(takeover)
            rounds.is_handing_over = True
            self.console.taken_over(weak, takeover)
        rounds.until = min(self._total, rounds.until + rounds.interval_env_steps)
        for trial in sweep.trials:
            trial.extend, trial.error = True, None
        self._folder.save(sweep)
        hand_over(sweep, self._folder)
        for trial in sweep.trials:
            self._read_outcome(trial)
        self._waiting.extend(sweep.trials)
        return True

    def _has_met_goal(self) -> bool:
        """Whether a member reached the goal in its last evaluation.

        That evaluation comes after the round's end, so the member's reason for finishing does not show it.
        """
        rows = (RunFolder(self._folder.path / trial.name).last_row("evaluations") for trial in self._sweep.trials)
        return any(row and row.get("reached_goal") for row in rows)

    def _values(self, rng: np.random.Generator) -> dict[str, float]:
        """The values that rank the members that finished the round.

        They measure each member's latest weights, because a takeover copies those. A member's score measures its best
        weights, which may be much older.
        """
        finished = {name: outcome for name, outcome in self.outcomes.items() if outcome.status == "finished"}
        evaluation = self._sample.config.evaluation
        has_rivals = evaluation.env_like(self._sample.config.env).has_rivals
        if self._sweep.config.metric != SCORE or evaluation.opponent or not has_rivals:
            return {name: outcome.last for name, outcome in finished.items() if outcome.last is not None}
        from rlpipe.sweeps.tournament import play_tournament  # imported late, since it loads torch

        run_dirs = {name: f"{self._folder.run_dir}/{name}" for name in finished}
        with hiding(self._sample.secrets):
            values = play_tournament(run_dirs, rng, self._jobs.trust, lambda: self._interrupted)
        self.console.played(values)
        return values

    def _perturbed(self, source: TrialRecord, rng: np.random.Generator) -> Point:
        setting = dict(source.current)
        for axis in self._sweep.axes:
            if axis.key in self._rounds.perturbed:
                is_allowed = functools.partial(_is_allowed, self._sample, axis.key)
                setting[axis.key] = pbt.explore(axis, setting[axis.key], is_allowed, rng)
        return setting


def _section_of(job: Job, key: str) -> tuple[Any, dict[str, Any], str]:
    """Return the schema of the key's config section, the section's values, and the key's name within it.

    The schema is None if the section's settings cannot be schedules.
    """
    from rlpipe.algorithms.base import parse_algorithm

    section, _, name = key_of(key).partition(".")
    sections = {"algorithm": parse_algorithm(job.config.algorithm)[1], "replay": job.config.replay}
    return (type(sections[section]), sections[section].model_dump(), name) if section in sections else (None, {}, name)


def _can_perturb(axis: Axis, job: Job) -> bool:
    """Whether the axis is numeric and its key takes a schedule, so that a single run can repeat the changes."""
    schema, _, name = _section_of(job, axis.key)
    try:
        is_number = isinstance(axis, Interval) or all(math.isfinite(float(value)) for value in axis.values)
    except ValueError:
        return False
    return is_number and schema is not None and takes_schedule(schema, name)


def _is_allowed(job: Job, key: str, value: float) -> bool:
    schema, values, name = _section_of(job, key)
    try:
        parse(schema, values | {name: value})
    except ConfigError:
        return False
    return True


def _check_shapes(sweep: Sweep, samples: list[Job]) -> None:
    from rlpipe.algorithms.modules import fresh_weights

    points = sweep.points()[:: max(1, len(sweep.seeds))]
    weights = [fresh_weights(job) for job in samples[: len(points)]]
    for one, other in itertools.combinations(range(len(points)), 2):
        keys = [key for key in points[one] if points[one][key] != points[other][key]]
        if len(keys) == 1 and (
            first_difference(weights[one], weights[other]) or samples[one].specs != samples[other].specs
        ):
            raise ConfigError(
                f"{key_of(keys[0])} changes the network's shape, and a population's members take each other's weights."
                "\nGive it one value, or use another sweep."
            )
