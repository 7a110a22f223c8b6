"""Checkpoints: one safetensors file each, with JSON metadata. docs/run-folder.md gives the format."""

import contextlib
import dataclasses
import json
import math
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from rlpipe.spec import rivals
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, warn
from rlpipe.spec.fragment import Arrays, under
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import SOLE, matching, of_policy, prefix_of
from rlpipe.spec.plain import from_plain, to_plain
from rlpipe.spec.reports import Counters, Snapshot
from rlpipe.spec.section import parse
from rlpipe.spec.spaces import EnvSpec
from rlpipe.store.buckets import Store, write_atomically
from rlpipe.store.migration import from_format_1, highest_evaluation
from rlpipe.store.remote import local_copy

FORMAT_VERSION = 2
_STATES_KEPT = 2
_SUFFIX = ".safetensors"


class DamagedError(ConfigError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    specs: dict[str, EnvSpec]  # by policy
    snapshot: Snapshot
    mean: float | None = None  # the mean evaluation return, which only the best checkpoint has
    elo: float | None = None  # the Elo rating, which only the best checkpoint of a self-play run has
    saved_format: int = FORMAT_VERSION  # the file's format; this object is always migrated to the current one
    sides: list[dict[str, Any]] = field(default_factory=list)  # in `best`: each side's policies, mean and counters

    @property
    def spec(self) -> EnvSpec:
        """The environment's spec, for a checkpoint with a single policy, such as `for_agent` returns."""
        return self.specs[SOLE]

    def policy_of(self, agent: str | None) -> str:
        """Return the name of the policy that plays this agent. `agent` may also be the name of a policy."""
        if SOLE in self.specs:
            return SOLE
        if agent is None:
            raise ConfigError(
                f"this run has several policies: {', '.join(self.specs)}.\n"
                "Name an agent that the one you want plays, with agent=NAME in Python or --agent NAME."
            )
        patterns = parse(EnvConfig, self.config["env"], "env").policies
        assert isinstance(patterns, dict)
        with contextlib.suppress(ConfigError) if agent in self.specs else contextlib.nullcontext():
            return matching(str(agent), patterns, "env.policies")
        return agent

    def for_agent(self, agent: str | None) -> "Checkpoint":
        """Return a checkpoint with only the policy that plays this agent, as if the run had no other."""
        if (policy := self.policy_of(agent)) == SOLE:
            return self
        snapshot = Snapshot(self.counters_of(policy), of_policy(policy, self.snapshot.weights))
        return dataclasses.replace(self, specs={SOLE: self.specs[policy]}, snapshot=snapshot, sides=[])

    def counters_of(self, policy: str) -> Counters:
        """Return the run's counters when this policy was taken. In the best checkpoint, they can differ by side."""
        own = [side["counters"] for side in self.sides if policy in side["policies"]]
        return Counters(**own[0]) if own else self.snapshot.counters


class CheckpointWriter:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._folder = Path(job.config.run_dir) / "checkpoints"
        self.best_path = self._folder / f"best{_SUFFIX}"
        self._last_snapshot = 0

    def continue_from(self, env_steps: int) -> None:
        self._last_snapshot = env_steps - env_steps % (self._job.config.checkpoint.snapshot_every_env_steps or 1)

    def save_state(self, snapshot: Snapshot) -> None:
        self._save(f"state-{snapshot.counters.steps}", snapshot)
        for path in list(_numbered(self._folder, "state").values())[:-_STATES_KEPT]:
            path.unlink(missing_ok=True)

    def save_best(
        self, snapshot: Snapshot, mean: float = -math.inf, elo: float | None = None, sides: Sequence[Any] = ()
    ) -> None:
        scores = {name: repr(float(score)) for name, score in (("mean", mean), ("elo", elo)) if score is not None}
        self._save(
            "best",
            Snapshot(snapshot.counters, snapshot.weights),
            **scores,
            **({"sides": json.dumps(sides)} if sides else {}),
        )

    def retire_best(self, snapshot: Snapshot) -> int:
        """Rename the best checkpoint to a snapshot, under a step that no other snapshot uses. Return that step."""
        step, period = snapshot.counters.steps, self._job.config.checkpoint.snapshot_every_env_steps
        if period and step % period == 0:  # a periodic snapshot has this step, though perhaps only in the bucket
            step -= 1
        while step in _numbered(self._folder, "snapshot"):
            step -= 1
        self.best_path.replace(self._folder / f"snapshot-{step}{_SUFFIX}")
        return step

    def save_snapshot(self, snapshot: Snapshot) -> None:
        # A snapshot is named after a multiple of the period, although whole fragments overshoot that step a little.
        steps, period = snapshot.counters.steps, self._job.config.checkpoint.snapshot_every_env_steps or 1
        while self._last_snapshot + period <= steps:
            self._save(f"snapshot-{self._last_snapshot + period}", snapshot)
            self._last_snapshot += period

    def _save(self, name: str, snapshot: Snapshot, **more: str) -> None:
        arrays = {f"policy/{key}": array for key, array in snapshot.weights.items()}
        arrays |= {f"learner/{key}": array for key, array in snapshot.learner.items()}
        arrays |= {f"pool/{key}": array for key, array in rivals.flattened(snapshot.pool).items()}
        header = {
            "format_version": str(FORMAT_VERSION),
            "config": self._job.config.model_dump_json(),
            **{prefix_of(policy) + "spec": spec.model_dump_json() for policy, spec in self._job.specs.items()},
            "counters": json.dumps(dataclasses.asdict(snapshot.counters)),
            "parts": json.dumps(snapshot.parts),
            "crc32": _checksum(arrays),
            **more,
        }
        if (config := self._job.config.plain()) != json.loads(header["config"]):  # JSON turns all keys into strings
            header["typed_config"] = json.dumps(to_plain(config))
        self._folder.mkdir(exist_ok=True)
        write_atomically(self._folder / f"{name}{_SUFFIX}", safetensors.numpy.save(arrays, header))


def load_checkpoint(run_dir: str | Path, which: str | int = "best") -> Checkpoint:
    """Load a run's checkpoint. If "latest" is damaged, warn and load the state before it."""
    folder = local_copy(run_dir, "checkpoints/")
    path = _find(folder, str(which))
    earlier = [state for state in state_paths(folder) if state != path] if which == "latest" else []
    return _newest_whole([*earlier, path])[1]


def take_over(run_dir: str, source: str, env_steps: int) -> bool:
    """Copy the weights and the optimiser of the run `source` into the newest state of a stopped run.

    Returns False if either run has no state. The stopped run keeps its replay and its counters. However, its step count
    is moved forward to `env_steps` if it is behind, so that the schedules do not repeat those steps.
    """
    own, theirs = (state_paths(local_copy(place, "checkpoints/state-")) for place in (run_dir, source))
    if not (own and theirs):
        return False
    (given, donor), kept = _newest_whole(theirs), _newest_whole(own)[1].snapshot
    skipped = max(0, env_steps - kept.counters.kept_steps)
    clock = "env_steps" if donor.snapshot.counters.env_steps else "updates"
    counters = dataclasses.replace(kept.counters, **{clock: kept.counters.steps + skipped})
    with safe_open(given, "numpy") as file:
        header = file.metadata() | {
            "counters": json.dumps(dataclasses.asdict(counters)),
            "parts": json.dumps(kept.parts),
        }
    store, name = Store(run_dir), f"state-{counters.steps}{_SUFFIX}"
    store.write(f"checkpoints/{name}", safetensors.numpy.save(safetensors.numpy.load_file(given), header))
    # Delete the older states, so that a resume cannot fall back on the weights that were replaced.
    for older in {path.name for path in own} - {name}:
        store.delete(f"checkpoints/{older}")
    return True


def _newest_whole(states: list[Path]) -> tuple[Path, Checkpoint]:
    """Read the last of `states`. If it is damaged, warn and read the one before it."""
    try:
        return states[-1], read_checkpoint(states[-1])
    except DamagedError as error:
        if len(states) == 1:
            raise
        warn(f"{str(error).splitlines()[0]} Using the one before it.")
        return states[-2], read_checkpoint(states[-2])


def state_paths(run_dir: Path) -> list[Path]:
    """Return the paths of the run's state checkpoints, oldest first."""
    return list(_numbered(run_dir / "checkpoints", "state").values())


def read_parts(path: Path) -> list[dict[str, Any]]:
    """Read a state's `Snapshot.parts` from its header, without loading the arrays. A damaged file gives no parts."""
    try:
        with safe_open(path, "numpy") as file:
            return json.loads(file.metadata().get("parts", "[]"))
    except (SafetensorError, ValueError):
        return []


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if int(header["format_version"]) > FORMAT_VERSION:
                raise ConfigError(
                    f"{path} has format version {header['format_version']}, and this rlpipe reads up to "
                    f"{FORMAT_VERSION}.\nUpgrade rlpipe."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(arrays) != header["crc32"]:
            raise ValueError("wrong checksum")
        counters, parts = Counters(**json.loads(header["counters"])), json.loads(header.get("parts", "[]"))
        config = (
            from_plain(json.loads(header["typed_config"])) if "typed_config" in header else json.loads(header["config"])
        )
        policies = [SOLE] if "spec" in header else list(config["env"]["policies"])
        specs = {policy: EnvSpec.model_validate_json(header[prefix_of(policy) + "spec"]) for policy in policies}
        version, sides = int(header["format_version"]), json.loads(header.get("sides", "[]"))
        if version == 1:
            from_format_1(config, specs[SOLE], arrays, parts)
            if path.stem == "best" and "mean" not in header:
                header["mean"] = repr(highest_evaluation(path.parents[1]))
        pool = rivals.unflattened(under("pool/", arrays))
        snapshot = Snapshot(counters, under("policy/", arrays), under("learner/", arrays), parts, pool)
        mean, elo = (float(header[name]) if name in header else None for name in ("mean", "elo"))
        return Checkpoint(config, specs, snapshot, mean, elo, version, sides)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise DamagedError(f"{path} is damaged ({cause}).\nChoose another checkpoint of the run.") from error


def _find(run_dir: Path, which: str) -> Path:
    folder = run_dir / "checkpoints"
    states, best = _numbered(folder, "state"), folder / f"best{_SUFFIX}"
    by_step = states | _numbered(folder, "snapshot")
    if which == "best" and best.exists():
        return best
    if not by_step:
        raise ConfigError(f"{run_dir} holds no checkpoint.\nName a run's folder, the one with config.yaml in it.")
    if which in ("best", "latest"):
        newest = max(by_step)
        return states.get(newest, by_step[newest])
    try:
        return by_step[float(which)]  # type: ignore[index]  # 1e5 finds 100000
    except (KeyError, ValueError):
        steps = [str(step) for step in sorted(by_step)]
        listed = ", ".join(steps if len(steps) <= 12 else [*steps[:6], "...", *steps[-6:]])
        raise ConfigError(f"{run_dir} has no checkpoint {which}.\nChoose best, latest or a step: {listed}.") from None


def in_step_order(paths: Iterable[Path], kind: str) -> dict[int, Path]:
    """Return the paths that are named `KIND-STEP.safetensors`, keyed by their steps in rising order."""
    matches = {path: re.fullmatch(rf"{kind}-(\d+){re.escape(_SUFFIX)}", path.name) for path in paths}
    return dict(sorted((int(match[1]), path) for path, match in matches.items() if match))


def _numbered(folder: Path, kind: str) -> dict[int, Path]:
    return in_step_order(folder.glob("*"), kind)


def _checksum(arrays: Arrays) -> str:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].tobytes(), crc)
    return f"{crc:08x}"
