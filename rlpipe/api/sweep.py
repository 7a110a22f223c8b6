"""Starts a sweep for `rlpipe -m` or resumes one, runs its trials, and prints their ranking."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from rlpipe.api.interrupts import Interrupted, Interrupts
from rlpipe.compat.gpu_probe import usable_gpus
from rlpipe.config.compose import key_of
from rlpipe.runtime.ray.connect import connect
from rlpipe.spec import resources
from rlpipe.spec.config import BUDGETS
from rlpipe.spec.console import forgiving_console
from rlpipe.spec.errors import RunError
from rlpipe.spec.job import Job
from rlpipe.store.folder import new_run_dir
from rlpipe.store.orphans import no_orphans
from rlpipe.store.trust import Trust, mark_as_own
from rlpipe.sweeps.folder import SweepFolder
from rlpipe.sweeps.grammar import amend, read
from rlpipe.sweeps.jobs import Jobs, at_a_time
from rlpipe.sweeps.population import Population, hand_over, plan_rounds
from rlpipe.sweeps.ranking import outcome_of
from rlpipe.sweeps.record import Sweep
from rlpipe.sweeps.trials import SweepTrials
from rlpipe.sweeps.trust import SweepCheck


def expand(overrides: Sequence[str], config_dir: str | None = None, config_name: str | None = None) -> list[list[str]]:
    """Return the plain overrides of each trial of a small grid, or of a representative sample for any other sweep."""
    sweep = read(overrides, config_dir, config_name)
    return [sweep.overrides_at(point) for point in sweep.points()]


@forgiving_console()
@no_orphans()
def start(
    overrides: Sequence[str], config_dir: str | None = None, config_name: str | None = None, trust: Trust = None
) -> None:
    sweep = read(overrides, config_dir, config_name)
    jobs = Jobs(sweep, trust)
    if run_dir := jobs.run_dir():
        SweepFolder(run_dir).check_unused()
    samples = jobs.check_new()
    if sweep.config.search == "pbt":
        plan_rounds(sweep, samples)
    grace = jobs.grace_env_steps(samples) if sweep.config.early_stopping else None
    concurrency = at_a_time(sweep, samples, sweep.num_trials)
    folder = SweepFolder(run_dir or new_run_dir(replace(samples[0], label="sweep")))
    with folder.held():
        folder.check_unused()  # another sweep may have started here during the checks
        trials = Population(sweep, folder, jobs, samples[0]) if sweep.rounds else SweepTrials(sweep, folder, jobs)
        _run(sweep, folder, trials, samples, grace, concurrency)


@forgiving_console()
@no_orphans()
def resume(folder: str, overrides: list[str], trust: Trust = None) -> None:
    """Resume a sweep. Finished trials are skipped, unfinished and failed ones continue, and so does the search."""
    place = SweepFolder(folder)
    with place.held():
        sweep = place.load()
        check = SweepCheck(sweep, place.path, overrides, trust)
        hand_over(sweep, place)
        amend(sweep, overrides)
        for trial in sweep.trials:
            trial.error = None
            # A finished trial's reason is the key of the limit that it reached. If an override changes that limit, the
            # trial continues. A population's budget is the exception, because its rounds extend the members.
            reason = outcome_of(place.path, trial, sweep).reason
            trial.extend |= reason in map(key_of, overrides) and not (sweep.rounds and reason in BUDGETS)
        jobs = Jobs(sweep, trust, check)
        if sweep.rounds:
            plan_rounds(sweep, samples := jobs.check_new())
            population = Population(sweep, place, jobs, samples[0])
            population.check_begun()
            return _run(sweep, place, population, samples, None, at_a_time(sweep, samples, sweep.num_trials))
        trials = SweepTrials(sweep, place, jobs)
        samples = trials.check_begun()
        if overrides or trials.has_new or (trials.num_left and not samples):
            samples += jobs.check_new()
        grace = jobs.grace_env_steps(samples) if sweep.config.early_stopping and trials.num_left else None
        _run(sweep, place, trials, samples, grace, at_a_time(sweep, samples, trials.num_left))


def _run(
    sweep: Sweep, folder: SweepFolder, trials: SweepTrials, samples: list[Job], grace: int | None, concurrency: int
) -> None:
    folder.save(sweep)
    mark_as_own(folder.path, *(job.config.plain() for job in samples))
    with Interrupts(trials.request_stop) as interrupts:
        try:
            if trials.num_left or trials.next_round():
                _run_on_ray(sweep, trials, samples, grace, concurrency)
        except BaseException as error:
            trials.abandon(str(error) or type(error).__name__)
            if interrupts.signum is None:
                raise
    trials.console.conclude()
    if interrupts.signum is not None:
        trials.console.interrupted()
        raise Interrupted(interrupts.signum)
    if unfinished := [name for name, outcome in trials.outcomes.items() if outcome.status != "finished"]:
        reason = trials.outcomes[unfinished[0]].reason.partition("\n")[0]
        raise RunError(
            f"{len(unfinished)} of {len(trials.outcomes)} trials failed, such as {unfinished[0]}: {reason}\n"
            f"Try them again with: rlpipe resume {shlex.quote(folder.run_dir)}"
        )


def _run_on_ray(sweep: Sweep, trials: SweepTrials, samples: list[Job], grace: int | None, concurrency: int) -> None:
    clusters = [job.config.cluster for job in samples]
    num_gpus = 0
    if any(map(resources.num_gpus, clusters)):
        import torch

        num_gpus, _ = usable_gpus(torch.cuda.device_count())  # a trial waits in Tune until its share of them is free
    with connect(samples[0], concurrency * max(map(resources.num_processes, clusters)), num_gpus):
        import ray

        from rlpipe.runtime.ray.tune import run_experiment

        if clusters[0].address and not sweep.config.max_concurrent:
            available = ray.cluster_resources()
            concurrency = min(trials.num_left, *(resources.trials_on_cluster(one, available) for one in clusters))
        if grace:
            trials.stop_early_from(grace)
        trials.console.begin(concurrency, any(cluster.num_gpus_per_learner for cluster in clusters))
        slowest = max(clusters, key=lambda cluster: cluster.timeout_s)
        run_experiment(trials, concurrency, slowest)
        while trials.next_round():
            run_experiment(trials, concurrency, slowest)
