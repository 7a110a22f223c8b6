"""Turns a composed config into a job, refusing what cannot work before anything starts."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlpipe.cli import machine
from rlpipe.core.config import ClusterConfig, EnvConfig, Experiment, parse
from rlpipe.core.errors import ConfigError, describe
from rlpipe.core.fragment import Arrays
from rlpipe.core.job import Job, allow_imports_from
from rlpipe.interop.registry import adopt
from rlpipe.runs.checkpoints import load_checkpoint
from rlpipe.runs.folder import RunFolder
from rlpipe.runs.loggers import has_wandb_key

if TYPE_CHECKING:
    from rlpipe.algorithms.base import Acting

_TRIAL_BATCH = 3
_MOST_WORKERS_PER_CORE = 16
_MOST_AUTO_RUNNERS = 4  # more would only wait for one learner
_AUTO_CAPACITY = 200_000
_BYTES_PER_PROCESS = 250e6

Warn = Callable[[str], None]


def prepare(values: dict[str, Any], choices: dict[str, str], warn: Warn) -> Job:
    values.pop("sweep", None)  # a sweep's trials are plain runs
    if values.pop("launch", None):
        raise ConfigError(f"cluster={choices.get('cluster')} is started by the launcher.\nPut `launch` after `rlpipe`.")
    fit_capacity = isinstance(values.get("replay"), dict) and values["replay"].get("capacity") == "auto"
    if fit_capacity:
        values["replay"]["capacity"] = _AUTO_CAPACITY
    _fill_in(values)
    config = parse(Experiment, values)
    _check_settings(config)
    _check_workers(config.cluster, warn)
    if config.run_dir:
        RunFolder(config.run_dir).check_unused()
    allow_imports_from(config.work_dir)
    adopt(config.env)

    # These load torch, which the mistakes above need not wait for.
    from rlpipe.algorithms.base import parse_algorithm
    from rlpipe.envs.gym import export_registration
    from rlpipe.envs.vector import Envs
    from rlpipe.training.modules import get_weights, make_module

    kind, settings = parse_algorithm(config.algorithm)
    values["algorithm"] |= settings.model_dump(mode="json")
    _check_gpus(config.cluster)
    envs = Envs(config.env, 1)
    envs.close()
    spec = envs.spec
    algorithm = kind(settings, spec, config.network)
    row_bytes = algorithm.replay_bytes_per_step()
    if fit_capacity:
        fitting = min(_AUTO_CAPACITY, machine.memory_bytes() // 4 // max(1, row_bytes))
        values["replay"]["capacity"] = max(fitting, 2 * config.replay.learning_starts)
    config = parse(Experiment, values)
    module = make_module(algorithm)
    _check_memory(config, row_bytes)
    algorithm.check(config)
    _check_decisions(algorithm)
    weights = _initial_weights(config.init_from, get_weights(module)) if config.init_from else None
    size = sum(parameter.numel() for parameter in module.parameters())
    registration, label = export_registration(config.env), _label(config.env, choices)
    return Job(config, spec, size, weights, registration, tuple(sys.path), label, kind.workers)


def _fill_in(values: dict[str, Any]) -> None:
    """Replace `auto` and relative paths, so that config.yaml says what really ran."""
    cluster = values.get("cluster")
    if isinstance(cluster, dict):
        cores = machine.num_cores()
        if cluster.get("num_env_runners") == "auto":
            cluster["num_env_runners"] = max(1, min(_MOST_AUTO_RUNNERS, cores // 2))
        if cluster.get("num_threads_per_learner") == "auto":
            runners = cluster["num_env_runners"] if isinstance(cluster.get("num_env_runners"), int) else 1
            cluster["num_threads_per_learner"] = max(1, min(4, cores - runners - 1))
    if values.get("run_dir") is None:
        values["run_dir"] = ""  # named when it is created
    values["work_dir"] = str(Path.cwd())
    for key in ("run_dir", "init_from"):
        if values.get(key) not in (None, ""):
            if "://" in str(values[key]):
                raise ConfigError(f"{key}={values[key]} is a URL.\nName a folder on this machine.")
            values[key] = str(Path(str(values[key])).expanduser().absolute())


def _label(env: EnvConfig, choices: dict[str, str]) -> str:
    name = choices.get("env", "gym")
    if name in ("gym", "minatar", "atari"):
        name = (env.id or env.target or f"{name}_{env.game}").rpartition(":")[2]
    return re.sub(r"[^\w.-]", "_", f"{choices.get('algorithm', 'run')}-{name}")


def _check_settings(config: Experiment) -> None:
    stop = config.stop
    if (
        stop.eval_return is not None
        and config.evaluation.every_env_steps is None
        and not (stop.env_steps or stop.time_s)
    ):
        raise ConfigError("stop.eval_return is never checked without evaluations.\nSet evaluation.every_env_steps.")
    if config.logger.wandb and config.logger.mode == "online" and not has_wandb_key():
        raise ConfigError("logger.mode=online needs a wandb API key.\nRun wandb login, or use logger.mode=offline.")


def _check_workers(cluster: ClusterConfig, warn: Warn) -> None:
    cores, workers = machine.num_cores(), cluster.num_env_runners + cluster.num_learners
    if cluster.num_learners > 1:
        raise ConfigError("a run has one learner in this version.\nUse cluster.num_learners=1.")
    if workers > _MOST_WORKERS_PER_CORE * cores:
        raise ConfigError(
            f"this run needs {workers} workers, and {cores} cores hold at most {_MOST_WORKERS_PER_CORE * cores}.\n"
            "Lower cluster.num_env_runners, and raise cluster.num_envs_per_env_runner instead."
        )
    if workers > cores and cluster.runtime == "ray":
        warn(f"{workers} workers share {cores} cores, so each runs slower. Lower cluster.num_env_runners to avoid it.")


def _check_gpus(cluster: ClusterConfig) -> None:
    import torch

    if cluster.num_gpus > (found := torch.cuda.device_count()):
        raise ConfigError(
            f"this run needs {cluster.num_gpus} GPU(s) ({cluster.num_learners} learner x "
            f"{cluster.num_gpus_per_learner:g}, {cluster.num_env_runners} env runners x "
            f"{cluster.num_gpus_per_env_runner:g}) and torch finds {found}.\n"
            "Use cluster=local, or lower cluster.num_gpus_per_learner or cluster.num_gpus_per_env_runner."
        )


def _check_decisions(algorithm: "Acting") -> None:
    """Try the algorithm on a blank batch, since a wrong shape would broadcast and train, badly."""
    from rlpipe.training.agent import Agent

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


def _check_memory(config: Experiment, bytes_per_row: int) -> None:
    cluster, capacity = config.cluster, config.replay.capacity
    needed, memory = capacity * bytes_per_row, machine.memory_bytes()
    processes = cluster.num_env_runners + 6 if cluster.runtime == "ray" else 1
    room = memory - processes * _BYTES_PER_PROCESS
    if room < 0:
        raise ConfigError(
            f"{cluster.num_env_runners} env runners need more than this machine's {memory / 1e9:.1f} GB of memory.\n"
            "Lower cluster.num_env_runners, or use cluster=inline."
        )
    if needed > room:
        raise ConfigError(
            f"replay.capacity={capacity} needs {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{memory / 1e9:.1f} GB.\nLower replay.capacity to at most {int(room // bytes_per_row)}."
        )


def _initial_weights(run_dir: str, fresh: Arrays) -> Arrays:
    try:
        saved = load_checkpoint(run_dir)
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from error
    weights = saved.snapshot.weights
    for name in sorted(fresh.keys() | weights.keys()):
        ours, theirs = (arrays[name].shape if name in arrays else "absent" for arrays in (fresh, weights))
        if ours != theirs:
            raise ConfigError(
                f"init_from={run_dir} has another network: its {name} is {theirs}, and this run's is {ours}.\n"
                "Use that run's algorithm and network settings, and an environment with the same spaces."
            )
    return weights
