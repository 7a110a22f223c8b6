"""Turns a composed config into a job, refusing what cannot work before anything starts."""

import dataclasses
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlpipe.compat import machine
from rlpipe.config import budget, environment, few_steps, fine_tuning, games, offline, room
from rlpipe.config.callbacks import check_callbacks
from rlpipe.config.compose import Choices
from rlpipe.config.hindsight import fit_hindsight
from rlpipe.config.own_code import bring_along, check_travels
from rlpipe.interop.rllib.registry import adopt
from rlpipe.runtime.loggers.wandb_login import find_login
from rlpipe.sources.watchdog import watching
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError, describe
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.job import Job, allow_imports_from, in_work_dir
from rlpipe.spec.secrets import without_password
from rlpipe.spec.section import parse
from rlpipe.spec.targets import LOCAL
from rlpipe.spec.variables import REFERENCE, hidden, hiding, references_in, resolved, values_of
from rlpipe.store.buckets import is_url
from rlpipe.store.folder import RunFolder
from rlpipe.store.remote import staging
from rlpipe.store.trust import Trust, admit_opponent

if TYPE_CHECKING:
    from rlpipe.algorithms.base import BaseAlgorithm

_TRIAL_BATCH = 3
_MOST_AUTO_RUNNERS = 4  # more would only wait for one learner
_MOST_AUTO_THREADS = 4
_AUTO_CAPACITY, _MOST_AUTO_CAPACITY = 200_000, 10**9
_ROWS_PER_ENV = 256  # an automatic replay holds at least this many rows for each copy, for a few fragments and items

Warn = Callable[[str], None]


def prepare(
    values: dict[str, Any],
    choices: Choices,
    warn: Warn,
    resumes_in: str | None = None,
    on_this_machine: bool = True,
    alone: bool = True,
    trust: Trust = None,
) -> Job:
    """Check a composed config, fill in its automatic settings, and return the job.

    `resumes_in` is the working directory, if the job continues a run. If `on_this_machine` is false, the job is not
    checked against this machine's cores, memory and GPUs. If `alone` is false, other trials share the machine, so the
    job does not try to use idle cores. `trust` applies to the run that `evaluation.opponent` names.
    """
    values.pop("sweep", None)  # a sweep's trials are plain runs
    if values.pop("launch", None):
        raise ConfigError(f"cluster={choices.get('cluster')} is started by the launcher.\nPut `launch` after `rlpipe`.")
    references = references_in(values)
    if url := references.get(("transport", "url")):
        references["transport", "url"] = without_password(url)
    variables = values_of(references.values())
    with hiding(variables):
        job = _checked(
            resolved(values),
            choices,
            lambda text: warn(hidden(text, variables)),
            resumes_in,
            on_this_machine,
            alone,
            trust,
        )
    config = job.config.referring(references)
    if config.cluster.address and "WANDB_API_KEY" in os.environ:
        variables["WANDB_API_KEY"] = os.environ["WANDB_API_KEY"]
    job = dataclasses.replace(job, config=config, label=_label(config.plain()["env"], choices), secrets=variables)
    if job.transport_url:
        from rlpipe.runtime.redis import link as redis_link

        redis_link.check(job)
    return job


def _checked(
    values: dict[str, Any],
    choices: Choices,
    warn: Warn,
    resumes_in: str | None,
    on_this_machine: bool,
    alone: bool,
    trust: Trust,
) -> Job:
    offline.settle(values, choices)
    fit_capacity = isinstance(values.get("replay"), dict) and values["replay"].get("capacity") == "auto"
    if fit_capacity:
        values["replay"]["capacity"] = _MOST_AUTO_CAPACITY  # until the spaces are known
    cluster = values["cluster"] if isinstance(values.get("cluster"), dict) else {}
    fit_threads, fit_runners = (cluster.get(key) == "auto" for key in ("num_threads_per_learner", "num_env_runners"))
    url = _fill_in(values, resumes_in or str(Path.cwd()))
    transport_url = _take_password(values)
    bring_along(values)
    auto = environment.take_auto_keys(values)
    config = parse(Experiment, values)
    _check_settings(config)
    _check_workers(config)
    if on_this_machine:
        room.check_place(config.cluster, warn)
    if config.run_dir and not resumes_in:
        RunFolder(config.run_dir).check_unused(url)
    allow_imports_from(config.work_dir)
    admit_opponent(config.evaluation.opponent, trust)
    evaluation_env = config.evaluation.env_like(config.env)
    with watching(config.cluster.timeout_s):  # these import the environment's module
        adopt(config.env)
        adopt(evaluation_env)
    if config.cluster.runtime == "ray":
        check_travels(values)
    check_callbacks(config.callbacks, warn)

    # These imports load torch, which is slow, so they come after the checks that do not need it.
    from torch.nn import ModuleList

    from rlpipe.algorithms.base import algorithm_class, parse_algorithm
    from rlpipe.config.memory import algorithm_that_fits, check_memory, module_that_fits
    from rlpipe.config.metric import check_metric
    from rlpipe.config.networks import fit_network
    from rlpipe.config.runners import use_idle_cores
    from rlpipe.learning.checks import check_training
    from rlpipe.sources.gym import export_registration

    offline.check(config, algorithm_class(config.algorithm))
    first = fine_tuning.first_policy(config.init_from) if config.init_from else None
    environment.settle_for_code(values, auto, algorithm_class(config.algorithm), first.config if first else None)
    if first:
        fine_tuning.inherit(values, auto, choices, algorithm_class(config.algorithm), first)
    kind, settings = parse_algorithm(values["algorithm"])
    # Lists and mappings stay as they were written, since a list may be a schedule and a mapping may hold a `Given`.
    as_written = {key: value for key, value in values["algorithm"].items() if isinstance(value, list | dict)}
    values["algorithm"] |= settings.model_dump(mode="json") | as_written
    few_steps.follow_recipe(values, choices)
    if kind.workers and (config.stop.updates or config.network.freeze or any(dict(config.fine_tuning).values())):
        raise ConfigError(
            f"{kind.__name__} has a learner of its own, which ignores stop.updates, network.freeze and fine_tuning.\n"
            "Leave those out."
        )
    if kind.workers and transport_url:
        raise ConfigError(f"{kind.__name__} moves its own experience, and cannot use Redis.\nUse transport=ray.")
    if kind.workers and config.cluster.inference == "central":
        raise ConfigError(f"{kind.__name__} has runners of its own.\nUse cluster.inference=local.")
    if on_this_machine:
        room.check_gpus(config.cluster, warn)
    with in_work_dir(config.work_dir), watching(config.cluster.timeout_s):
        found = environment.fit_to_env(
            values, auto, choices, warn, resumes=resumes_in is not None, sizes=on_this_machine, alone=alone
        )
        specs, lineup = found.specs, found.lineup
        if not kind.workers:  # a baseline builds its own networks
            fit_network(values["network"], config, specs, choices)
        goals = fit_hindsight(values, "replay.hindsight" in auto and not config.is_offline, choices, specs, warn)
        if resumes_in:
            budget.follow_new_budget(values, config)
        else:
            budget.follow_budget(values, config, choices)
            offline.follow_budget(values, config, choices)
            offline.draw_choices(values, config, specs, choices)
        config, settings = parse(Experiment, values), parse_algorithm(values["algorithm"])[1]
        environment.check_evaluation_env(config, specs)
        check_metric(config)
    algorithms = {policy: algorithm_that_fits(kind, settings, spec, config) for policy, spec in specs.items()}
    largest = max(algorithms, key=lambda policy: algorithms[policy].replay_bytes_per_step(config.replay))
    if fit_capacity:
        row_bytes = algorithms[largest].replay_bytes_per_step(config.replay)
        fitting = min(auto_capacity(config.cluster.num_envs), machine.memory_bytes() // 4 // max(1, row_bytes))
        values["replay"]["capacity"] = max(fitting, 2 * config.replay.learning_starts)
    modules = {policy: module_that_fits(algorithm, config, on_this_machine) for policy, algorithm in algorithms.items()}
    if fit_threads and alone and _shares_cores_well(algorithms[largest], modules[largest], config):
        values["cluster"]["num_threads_per_learner"] = _threads(machine.num_cores(), config.cluster.num_learners)
    may_split = fit_runners and choices.is_default("cluster.num_envs_per_env_runner")
    if may_split and alone and not (kind.workers or found.is_batched):
        use_idle_cores(values, config, modules[largest], found.step_cpu_s)
    config = parse(Experiment, values)
    everything = ModuleList(modules.values())
    memory = check_memory(config, algorithms[largest], everything) if on_this_machine else 0
    for policy, algorithm in algorithms.items():
        own = Job(config, specs, 0, lineup=lineup).for_policy(policy).config
        algorithm.check(own)
        if config.replay.demonstrations is not None:
            _check_demonstrations(algorithm, own, warn)
        _check_decisions(algorithm)
        check_training(algorithm, modules[policy])
    logged = offline.examine(config, algorithms[largest], choices, warn) if config.is_offline else None
    weights, taken_over = None, ""
    if first:
        job = Job(config, specs, 0, workers=kind.workers, lineup=lineup)
        config, weights, taken_over = fine_tuning.start_from(first, job, values, auto, choices, warn)
    size = sum(parameter.numel() for parameter in everything.parameters())
    return Job(
        config,
        specs,
        size,
        weights,
        export_registration(config.env, evaluation_env),
        tuple(sys.path),
        workers=kind.workers,
        transport_url=transport_url,
        url=url,
        resumes=resumes_in is not None,
        memory_bytes=memory,
        lineup=lineup,
        goals=goals,
        logged=logged,
        taken_over=taken_over,
    )


def auto_capacity(num_envs: int) -> int:
    return max(_AUTO_CAPACITY, _ROWS_PER_ENV * num_envs)


def _fill_in(values: dict[str, Any], work_dir: str) -> str | None:
    """Replace `auto` and relative paths, so that config.yaml says what really ran. Returns run_dir if it is a URL."""
    cluster = values.get("cluster")
    if isinstance(cluster, dict):
        cores, learners = machine.num_cores(), cluster.get("num_learners")
        learners = max(1, learners) if isinstance(learners, int) else 1
        if cluster.get("num_env_runners") == "auto":
            cluster["num_env_runners"] = learners * max(1, min(_MOST_AUTO_RUNNERS, cores // 2 // learners))
        if cluster.get("num_threads_per_learner") == "auto":
            runners = cluster["num_env_runners"] if isinstance(cluster.get("num_env_runners"), int) else 1
            cluster["num_threads_per_learner"] = _threads(cores - runners - 1, learners)
    url = values["run_dir"].rstrip("/") if is_url(values.get("run_dir")) else None
    values["run_dir"] = staging(url) if url else values.get("run_dir")
    if values["run_dir"] is None:
        values["run_dir"] = ""  # named when it is created
    values["work_dir"] = work_dir
    games.locate_opponent(values.get("evaluation"))
    for key in ("run_dir", "init_from"):
        if values.get(key) not in (None, "") and not is_url(values[key]):
            values[key] = str(Path(str(values[key])).expanduser().absolute())
    return url


def _threads(cores: int, learners: int) -> int:
    return max(1, min(_MOST_AUTO_THREADS, cores // learners))


def _shares_cores_well(algorithm: "BaseAlgorithm", module: Any, config: Experiment) -> bool:
    """Whether the learner can have threads on the cores that the runners use too.

    The threads of a recorded update sleep while they wait, so they can use the time in which the runners are idle.
    """
    from rlpipe.algorithms.modules import can_record

    cluster = config.cluster
    is_local = not (cluster.address or cluster.num_gpus_per_learner or cluster.num_inference_servers)
    # If the learner trains in its spare time, the runners are never idle, and more threads would only slow them down.
    is_busy = config.replay.spare_ratio and cluster.runtime == "ray"
    return is_local and not is_busy and can_record(algorithm, module, config, "cpu")


def _take_password(values: dict[str, Any]) -> str | None:
    """Take the password out of the config, before anything can print or save it. Returns the whole URL."""
    transport = values.get("transport")
    if not isinstance(transport, dict) or transport.get("kind") != "redis":
        return None
    from rlpipe.runtime.redis import link as redis_link

    transport["url"], whole = redis_link.resolve(transport.get("url"))
    return whole


def _label(env: dict[str, Any], choices: dict[str, str]) -> str:
    name = choices.get("env", "gym")
    if name in ("gym", "minatar", "atari", "pettingzoo"):
        name = REFERENCE.sub(r"\g<name>", env["id"] or env["_target_"] or f"{name}_{env['game']}")
        name = name.rpartition(":")[2].rpartition(f"{LOCAL}.")[2].removeprefix("__main__.")
    return re.sub(r"[^\w.-]", "_", f"{choices.get('algorithm', 'run')}-{name}")


def _check_settings(config: Experiment) -> None:
    stop = config.stop
    if (
        stop.eval_return is not None
        and config.evaluation.every_env_steps is None
        and not (stop.env_steps or stop.updates or stop.time_s)
    ):
        raise ConfigError("stop.eval_return is never checked without evaluations.\nSet evaluation.every_env_steps.")
    if config.logger.wandb and config.logger.mode == "online" and not find_login():
        raise ConfigError("logger.mode=online needs a wandb API key.\nRun wandb login, or use logger.mode=offline.")


def _check_workers(config: Experiment) -> None:
    cluster = config.cluster
    if cluster.runtime == "inline" and (cluster.num_learners > 1 or cluster.address):
        raise ConfigError("cluster=inline is one process, with one learner.\nUse cluster=local or cluster=existing.")
    if cluster.num_env_runners < cluster.num_learners and config.transport.kind == "ray" and not config.is_offline:
        raise ConfigError(
            f"cluster.num_env_runners={cluster.num_env_runners} leaves a learner without a runner.\n"
            f"Raise it to at least {cluster.num_learners}, or let outside actors join through transport=redis."
        )
    if cluster.inference == "central" and config.transport.kind == "redis":
        raise ConfigError("runners that send through Redis act for themselves.\nUse cluster.inference=local.")
    if cluster.inference == "central" and cluster.num_gpus_per_env_runner:
        raise ConfigError(
            "with cluster.inference=central, runners hold no network: it acts on the learner's device.\n"
            "Use cluster.num_gpus_per_env_runner=0."
        )
    if cluster.runners_to_start > cluster.num_env_runners:
        raise ConfigError("cluster.min_env_runners is above cluster.num_env_runners.\nLower it.")


def _check_demonstrations(algorithm: "BaseAlgorithm", config: Experiment, warn: Warn) -> None:
    from rlpipe.algorithms.off_policy import OffPolicy
    from rlpipe.sources.dataset import check_demonstrations

    if not isinstance(algorithm, OffPolicy):
        raise ConfigError(
            f"{type(algorithm).__name__} cannot learn from demonstrations.\n"
            "Use an off-policy algorithm of rlpipe's, such as algorithm=r2d2 or algorithm=sac."
        )
    check_demonstrations(config, algorithm.spec, warn)


def _check_decisions(algorithm: "BaseAlgorithm") -> None:
    """Check the shapes that the algorithm gives for a blank batch. A wrong one would broadcast, and train badly."""
    from rlpipe.acting.agent import Agent

    agent, spec, name = Agent(algorithm, _TRIAL_BATCH), algorithm.spec, type(algorithm).__name__
    try:
        decision = agent.decide({part.name: part.blank(_TRIAL_BATCH) for part in spec.parts})
    except Exception as error:
        raise ConfigError(f"{name}.decide raised {describe(error)} on {_TRIAL_BATCH} observations.") from error
    found = {"action": decision.action, "value": decision.value} | decision.extras
    expected = {
        "action": spec.actions.blank(_TRIAL_BATCH).shape,
        "value": (_TRIAL_BATCH,),
        "q": (_TRIAL_BATCH, spec.actions.n),
    }
    for key in ("q", "action", "value"):
        if key in found and found[key].shape != expected[key]:
            raise ConfigError(
                f"{name}'s network gave {key} of shape {list(found[key].shape)} for {_TRIAL_BATCH} observations.\n"
                f"Expected {list(expected[key])}."
            )


def first_difference(fresh: Arrays, saved: Arrays) -> str | None:
    for name in sorted(fresh.keys() | saved.keys()):
        ours, theirs = (arrays[name].shape if name in arrays else "absent" for arrays in (fresh, saved))
        if ours != theirs:
            return f"{name} is {theirs}, and this run's is {ours}"
    return None
