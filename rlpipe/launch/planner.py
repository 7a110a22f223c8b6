"""Turns the overrides of `rlpipe launch` into a plan, refusing what cannot work before anything is created."""

import copy
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlpipe.config import offline, preflight
from rlpipe.config.compose import Choices, compose, key_of
from rlpipe.config.environment import take_auto_keys
from rlpipe.config.games import locate_opponent
from rlpipe.launch import datasets, variables
from rlpipe.launch.payload import CONFIG_DIR
from rlpipe.launch.plan import Plan
from rlpipe.launch.settings import Pools, parse_settings
from rlpipe.launch.sizing import Demand, lay_out
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.secrets import without_password
from rlpipe.spec.section import parse
from rlpipe.spec.variables import hidden, hiding, references_in, resolved, values_of
from rlpipe.store.buckets import is_url
from rlpipe.sweeps.grammar import read

# For each key that only the user can set: a dry run's placeholder, why the key is needed, and a hint for its value.
_PLACEHOLDERS = {
    "bucket": ("your-bucket", "the results would vanish with the cluster", "BUCKET"),
    "project": ("your-project", "Google Cloud needs a project", "PROJECT_ID"),
    "ssh_cidr": ("203.0.113.0/32", "SSH is opened only to a range that you give", "YOUR_IP/32"),
    "image": ("your-registry/rlpipe:tag", "the pods need an image; --dry-run writes its Dockerfile", "IMAGE"),
}
_SCHEMES = {"aws": ("s3",), "gcp": ("gs",), "kubernetes": ("s3", "gs")}
_NODE_LOCAL = ("/tmp", "/var/tmp", "/dev/shm")
_MOST_AT_ONCE = {"grid": 16, "random": 16, "pbt": 16, "optuna": 4}  # TPE learns only from trials that have ended

Values = dict[str, Any]


def make_plan(
    overrides: Sequence[str],
    warn: Callable[[str], None],
    *,
    multirun: bool = False,
    config_dir: str | None = None,
    address: str | None = None,
    out: Path | None = None,
    dry_run: bool = False,
    keep: bool = False,
) -> tuple[Plan, Path]:
    """The plan, and the folder for its files."""
    sweep = read(overrides, config_dir) if multirun else None
    # One point for each setting is enough, since the seed does not change the resources that a trial needs.
    points = sweep.points()[:: max(1, len(sweep.seeds))] if sweep else []
    each = [sweep.overrides_at(point) for point in points] if sweep else [list(overrides)]
    composed = [compose(these, config_dir) for these in each]
    # These keep `${oc.env:NAME}` references, and `configs` has their values.
    written = [values for values, _ in composed]
    configs = [resolved(values) for values in written]
    for values, (_, choices) in zip(configs, composed, strict=True):
        offline.settle(values, choices)
    private = values_of(references_in(written).values())
    launch = _launch_section(configs, composed[0][1].get("cluster"), address)
    launch |= {key: written[0]["launch"][key] for key in variables.KEPT_SETTINGS if key in launch}
    parse_settings(launch)
    launch["name"] = launch.get("name") or time.strftime("rlpipe-%Y%m%d-%H%M%S")
    folder = (out or Path("outputs", "launch", launch["name"])).absolute()
    given = configs[0].get("run_dir")
    missing = [key for key in _PLACEHOLDERS if launch.get(key, True) is None and not (key == "bucket" and given)]
    launch |= {key: _PLACEHOLDERS[key][0] for key in missing}
    settings = parse_settings(launch)
    run_dir = _run_dir(launch, given and str(given), folder, warn)

    with hiding(private):
        trials = [_experiment(values, settings.target) for values in configs]
    for values in written:
        _check_password(values["transport"].get("url") or "")
    at_once = min(sweep.num_trials, sweep.config.max_concurrent or _MOST_AT_ONCE[sweep.config.search]) if sweep else 1
    copies = min(at_once, max(1, len(sweep.seeds))) if sweep else 1
    # Refuse a bad layout early, before torch loads.
    lay_out(settings, [Demand.of(trial) for trial in trials], 1)
    if missing and not dry_run:
        why = _PLACEHOLDERS[missing[0]][1]
        cure = " ".join(f"launch.{key}={_PLACEHOLDERS[key][2]}" for key in missing)
        raise ConfigError(f"launch.{missing[0]} is not set, and {why}.\nAdd {cure}.")
    with hiding(private):
        demands = [
            _rehearse(trial, values, choices, dry_run, lambda text: warn(hidden(text, private)))
            for trial, values, (_, choices) in zip(trials, configs, composed, strict=True)
        ]
        shipped = datasets.shipped(trials, settings, folder)
    groups, at_once = lay_out(settings, demands * copies, at_once)
    for key in missing:
        warn(f"launch.{key} is not set, so the files hold the placeholder {launch[key]}.")

    arguments = _remote_overrides(overrides, each, written, config_dir)
    arguments += [f"run_dir={run_dir}", *([f"sweep.max_concurrent={at_once}"] if sweep else [])]
    config_dir = config_dir and str(Path(config_dir).resolve())
    options = ["--config-dir", config_dir if settings.target == "slurm" else CONFIG_DIR] if config_dir else []
    plan = Plan(
        name=launch["name"],
        settings=settings.model_dump(),
        groups=groups,
        run_dir=run_dir,
        arguments=[*(["-m"] if sweep else []), *options, *arguments],
        work_dir=str(Path.cwd()),
        config_dir=config_dir,
        address=address,
        reads=tuple(sorted({run for values in configs for run in _runs_read(values).values() if is_url(run)})),
        datasets=shipped,
        keep=keep,
        variables=tuple(sorted(set().union(*map(variables.needed_by_the_job, written)) - set(settings.env))),
        wandb=any(trial.logger.wandb and trial.logger.mode in ("auto", "online") for trial in trials),
        placement_timeout_s=max(trial.cluster.placement_timeout_s for trial in trials),
        placeholders=tuple(missing),
    )
    if isinstance(settings, Pools) and not any(trial.cluster.num_gpus_per_learner for trial in trials):
        warn("the learners use no GPU, so they may share the env runners' machines, which can be taken away.")
    return plan, folder


def _launch_section(configs: list[Values], choice: str | None, address: str | None) -> Values:
    launch = configs[0].get("launch")
    if any(values.get("launch") != launch for values in configs):
        raise ConfigError("the trials of a sweep share one cluster.\nGive cluster and each launch.* key one value.")
    if launch is not None and not isinstance(launch, dict):
        raise ConfigError("launch is a section.\nSet its keys, such as launch.name=NAME.")
    if address:
        if choice != "existing" or not address.startswith(("http://", "https://")):
            raise ConfigError(
                "--address names a cluster that is up.\nWrite cluster=existing --address http://HOST:8265."
            )
        return (launch or {}) | {"target": "existing"}
    if not launch or "target" not in launch:
        raise ConfigError(
            f"cluster={choice} has nothing to launch.\n"
            "Choose cluster=aws, gcp, kubernetes or slurm, or cluster=existing --address http://HOST:8265."
        )
    return dict(launch)


def _run_dir(launch: Values, given: str | None, folder: Path, warn: Callable[[str], None]) -> str:
    target = launch["target"]
    if target in _SCHEMES:
        schemes = _SCHEMES[target]
        if given and launch["bucket"]:
            raise ConfigError("run_dir and launch.bucket both say where the results go.\nGive one of them.")
        bucket = launch["bucket"] if "://" in (launch["bucket"] or "") else f"{schemes[0]}://{launch['bucket']}"
        run_dir = (given or f"{bucket.rstrip('/')}/{launch['name']}").rstrip("/")
        scheme, _, place = run_dir.partition("://")
        if not is_url(run_dir):
            raise ConfigError(
                f"run_dir={given} would vanish with the cluster.\n"
                f"Use launch.bucket=BUCKET or run_dir={schemes[0]}://BUCKET/RUN."
            )
        if scheme not in schemes or "/" not in place or any(sign in place for sign in "*?$\\"):
            raise ConfigError(f"cluster={target} cannot keep results in {run_dir}.\nWrite {schemes[0]}://BUCKET/RUN.")
        return run_dir
    if given and is_url(given):
        return given.rstrip("/")
    if target == "existing":
        if not (given and Path(given).is_absolute()):
            raise ConfigError(
                "the results would vanish with the job's temporary folder.\n"
                "Give run_dir=s3://BUCKET/RUN, or an absolute path on the head."
            )
        return given
    path = Path(given).expanduser().absolute() if given else folder / "run"
    for shared in {path, folder, Path.cwd()}:
        if any(shared.is_relative_to(local) for local in _NODE_LOCAL):
            warn(f"{shared} must be on storage that all nodes share, and temporary folders seldom are.")
            break
    return str(path)


def _experiment(values: Values, target: str) -> Experiment:
    values = {key: value for key, value in values.items() if key not in ("launch", "sweep")}
    for key in ("num_env_runners", "num_threads_per_learner"):
        if values["cluster"].get(key) == "auto":
            if target != "existing":
                raise ConfigError(
                    f"cluster.{key}=auto is derived from a machine's size, but a launch derives its machines from this "
                    "key.\nGive a number."
                )
            values["cluster"] = values["cluster"] | {key: 1}  # a stand-in, used only for the checks here
    if values["replay"].get("capacity") == "auto":  # an estimate, since the cluster will size it to its own memory
        envs = int(values["cluster"]["num_env_runners"]) * int(values["cluster"]["num_envs_per_env_runner"])
        capacity = max(preflight.auto_capacity(envs), 2 * int(values["replay"]["learning_starts"]))
        values["replay"] = values["replay"] | {"capacity": capacity}
    for key, run in _runs_read(values).items() if target in _SCHEMES else ():
        if not is_url(run):
            raise ConfigError(
                f"{key} is a folder on this machine, which the cluster cannot read.\nCopy it to the bucket."
            )
        if (scheme := run.partition("://")[0]) not in _SCHEMES[target]:
            raise ConfigError(
                f"cluster={target} has no credentials for {key}'s {scheme}://.\nCopy the run to the bucket."
            )
    values |= {section: dict(values[section]) for section in ("env", "network", "algorithm")}
    auto = take_auto_keys(values)
    if "env.self_play" in auto:
        values["env"]["self_play"] = values["evaluation"].get("opponent") is not None
    config = parse(Experiment, values | {"run_dir": "", "work_dir": str(Path.cwd())})
    if target != "existing" and config.cluster.address != "auto":
        raise ConfigError(f"cluster={target} makes its own cluster.\nLeave cluster.address at auto.")
    return config


def _check_password(url: str) -> None:
    if without_password(url) != url:
        raise ConfigError(
            "transport.url holds a password, and the launcher writes its overrides into files.\n"
            "Give the password as ${oc.env:NAME}."
        )


def _runs_read(values: Values) -> dict[str, str]:
    """The other runs that a config names, by their keys."""
    evaluation = dict(values["evaluation"])
    locate_opponent(evaluation)
    opponent = evaluation.get("opponent")
    named = {"init_from": values.get("init_from"), "evaluation.opponent": "/" in str(opponent) and opponent}
    return {key: str(run) for key, run in named.items() if run}


def _rehearse(
    config: Experiment, composed: Values, choices: Choices, dry_run: bool, warn: Callable[[str], None]
) -> Demand:
    """Run the pre-run checks on this machine, so that mistakes show before a cluster costs money.

    Returns what the trial needs, including the memory for its replay and its dataset.
    """
    from rlpipe.algorithms.modules import algorithms_of

    values = config.model_dump(mode="json")
    for section, name in (key.split(".") for key in take_auto_keys(copy.deepcopy(composed))):
        values[section][name] = "auto"  # so that they are resolved here in the same way as on the cluster
    if dry_run and is_url(config.init_from):  # reading it would need credentials
        values["init_from"] = None
    if dry_run and is_url(config.evaluation.opponent):
        values["evaluation"]["opponent"] = None
    if config.transport.kind == "redis":  # the server may be reachable only from the cluster
        values["transport"] = {"kind": "ray"}
        values["cluster"]["num_env_runners"] = max(config.cluster.num_env_runners, config.cluster.num_learners)
    job = preflight.prepare(values, choices, warn, on_this_machine=False)
    row_bytes = max(each.replay_bytes_per_step(job.config.replay) for each in algorithms_of(job).values())
    replay_bytes = 0 if config.is_offline else config.replay.capacity * row_bytes
    return Demand.of(config, replay_bytes, datasets.size_in_memory(job))


def _remote_overrides(
    overrides: Sequence[str], each: list[list[str]], configs: list[Values], config_dir: str | None
) -> list[str]:
    """The overrides for the job on the cluster.

    They are the user's own, as typed, with `cluster=existing` and the `cluster.*` values that the launch's config
    chose.
    """

    def travelling(these: Sequence[str]) -> list[str]:
        stay = ("cluster", "run_dir", "sweep.max_concurrent")
        return [o for o in these if key_of(o) not in stay and key_of(o).partition(".")[0] != "launch"]

    remote = [compose(["cluster=existing", *travelling(these)], config_dir)[0] for these in each]
    typed, sizes = {key_of(override) for override in overrides}, []
    is_offline = all(values["data"].get("path") for values in configs)
    for key, value in configs[0]["cluster"].items():
        if f"cluster.{key}" in typed or (is_offline and key == "num_env_runners"):
            continue
        if any(there["cluster"].get(key) != here["cluster"][key] for here, there in zip(configs, remote, strict=True)):
            if any(values["cluster"][key] != value for values in configs):
                raise ConfigError(f"only some of the trials set cluster.{key}.\nGive it on the command line.")
            sizes.append(f"cluster.{key}={json.dumps(value)}")
    # A recipe may contain launch settings, which `rlpipe` refuses outside a launch, so we remove them.
    return ["cluster=existing", *sizes, *travelling(overrides), *(["~launch"] if "launch" in remote[0] else [])]
