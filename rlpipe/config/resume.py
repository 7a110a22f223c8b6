"""Turns a run's folder and some overrides into a job that continues the run. It does not change the folder."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlpipe.config.callbacks import add_objects
from rlpipe.config.compose import Choices, compose, key_of, read_override
from rlpipe.config.mapping import Entry
from rlpipe.config.preflight import first_difference, prepare
from rlpipe.config.saved import read_config
from rlpipe.spec import metrics
from rlpipe.spec.callback import Callback
from rlpipe.spec.errors import ConfigError, warn
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import are_alike
from rlpipe.spec.objects import KEYS, check_rebuildable, put
from rlpipe.spec.variables import resolved
from rlpipe.store.checkpoints import Checkpoint, DamagedError, read_checkpoint, state_paths
from rlpipe.store.folder import RunFolder
from rlpipe.store.remote import local_copy
from rlpipe.store.states import missing_states
from rlpipe.store.trust import Trust, admit

_SWAPPABLE_GROUPS = ("cluster", "logger", "transport")
_CODE = ("env", "network", "algorithm")
_FIXED = ("algorithm", "env", "network", "replay", "experiment", "run_dir", "init_from", "work_dir")
# These are tuned for each algorithm, so they keep their values when the `cluster` group is swapped.
_TUNED = ("num_envs_per_env_runner", "rollout_fragment_length", "weight_sync_steps")
_GAP = "every_env_steps"


class Unresumable(ConfigError):
    """The problem lies in the run's own folder, so no override could help."""


def resumed_job(
    run_dir: str,
    overrides: Sequence[str],
    entries: Sequence[Entry] = (),
    callbacks: Sequence[Callback] = (),
    trust: Trust = None,
) -> Job:
    """The job that continues a run. `entries` and `callbacks` hold the Python values that a caller has passed."""
    folder = local_copy(run_dir, "config.yaml", "checkpoints/state-")
    try:
        saved = _newest_state(folder, run_dir)
        values = read_config(folder, run_dir, saved)
    except ConfigError as error:
        raise Unresumable(str(error)) from error
    if not saved and _has_trained(RunFolder(local_copy(run_dir, "metrics.jsonl", "evaluations.jsonl"))):
        raise Unresumable(missing_states(run_dir))
    for override in sorted(overrides, key=lambda override: "." in override.partition("=")[0]):  # groups first
        _apply(values, override)
    for entry in entries:
        _set(values, entry)
    runners, learners = (values["cluster"].get(key) for key in ("num_env_runners", "num_learners"))
    given = [*overrides, *(entry.key for entry in entries)]
    is_given = any("num_env_runners" in override for override in given)
    if not is_given and isinstance(runners, int) and isinstance(learners, int) and 0 < runners < learners:
        values["cluster"]["num_env_runners"] = learners  # each learner needs a runner
    is_edited = saved and values["evaluation"].get(_GAP) != saved.config["evaluation"][_GAP]
    if is_edited or f"evaluation.{_GAP}" in map(key_of, given):
        values["evaluation"][f"usual_{_GAP}"] = None  # a gap that the user has set is not adjusted to the budget
    init_from = values["init_from"]
    values["init_from"] = None if saved else init_from  # that run may be gone by now
    values = admit(values, run_dir, trust, vouched=[*map(key_of, overrides), *(entry.key for entry in entries)])
    values["run_dir"] = run_dir
    work_dir = values["work_dir"] if values["work_dir"] and Path(values["work_dir"]).is_dir() else str(Path.cwd())
    check_rebuildable(resolved(values, _CODE), _CODE, "call rlpipe.resume(run_dir, {})")
    add_objects(values, callbacks, resumes=True)
    job = prepare(values, Choices(), warn, resumes_in=work_dir, trust=trust)
    if saved:
        if are_alike(job.specs, saved.specs):  # keep the observation bounds that the weights were trained with
            job = dataclasses.replace(job, specs=saved.specs)
        _check_fit(job, saved)
    return dataclasses.replace(job, config=job.config.model_copy(update={"init_from": init_from}))


def _has_trained(folder: RunFolder) -> bool:
    return bool(metrics.step_of(folder.last_row("metrics") or {}) or folder.last_row("evaluations"))


def _newest_state(folder: Path, run_dir: str) -> Checkpoint | None:
    damage = None
    for path in reversed(state_paths(folder)):
        try:
            return read_checkpoint(path)
        except DamagedError as error:
            damage = damage or error
    if damage:
        anew = shlex.quote(f"init_from={run_dir}")
        raise ConfigError(f"{str(damage).splitlines()[0]} So are all earlier states.\n{anew} starts anew.")
    return None


def _apply(values: dict[str, Any], text: str) -> None:
    override = read_override(text)
    key = override.key_or_group
    _check_may_change(key)
    if key in _SWAPPABLE_GROUPS:
        kept = {name: values[key][name] for name in _TUNED if name in values[key]}
        chosen = compose([text])[0]
        values[key] = chosen[key] | kept
        values["launch"] = chosen.get("launch")
        return
    *path, name = key.split(".")
    section = values
    for part in path:
        if not isinstance(section.get(part), dict):
            raise ConfigError(f"unknown key {key}.\nThe run's config.yaml lists the keys.")
        section = section[part]
    if override.is_delete():
        section.pop(name, None)
    else:
        section[name] = override.value()


def _set(values: dict[str, Any], entry: Entry) -> None:
    _check_may_change(entry.key)
    put(values, entry.path, entry.value)
    if entry.key == KEYS["env"] and entry.value is not None:
        values["env"]["id"] = None


def _check_may_change(key: str) -> None:
    if key in _FIXED:
        raise ConfigError(f"a resumed run keeps its {key}.\nChange single keys, or start a new run with init_from.")


def _check_fit(job: Job, saved: Checkpoint) -> None:
    from rlpipe.algorithms.base import Algorithm
    from rlpipe.algorithms.modules import algorithms_of, fresh_weights
    from rlpipe.learning.learner import Learner

    cure = "Resume without that override, or start a new run."
    if job.specs != saved.specs and job.config.env.is_none:
        raise ConfigError(
            f"data.path={job.config.data.path} has other spaces or columns than the dataset that the run learnt from.\n"
            "Import that table again as it was, or start a new run."
        )
    if job.specs != saved.specs:
        raise ConfigError(f"the spaces of {job.config.env.name} are not those that the run was trained on.\n{cure}")
    if difference := first_difference(fresh_weights(job), saved.snapshot.weights):
        raise ConfigError(f"the overrides change the network's shape. In the checkpoint, {difference}.\n{cure}")
    for policy, algorithm in algorithms_of(job).items():
        if not isinstance(algorithm, Algorithm):
            continue
        try:
            if job.config.plain()["algorithm"].get("optimizer") != saved.config["algorithm"].get("optimizer"):
                raise ValueError("it is of another kind")
            Learner(algorithm, 0).set_state(saved.snapshot.of(policy), is_blank=False)
        except (KeyError, ValueError, RuntimeError) as error:
            raise ConfigError(f"the checkpoint's optimiser does not fit these settings: {error}.\n{cure}") from error
