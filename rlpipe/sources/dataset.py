"""A local Minari dataset, read as the episodes of one environment."""

import contextlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.sources.reading import as_part, undefined
from rlpipe.sources.spaces import describe_spaces
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError, describe
from rlpipe.spec.spaces import MASK, EnvSpec, Observation, ObsPart

COLUMNS = "rlpipe_columns"  # the key of an imported dataset's metadata that names the table's columns

_CURE = "Record it in this environment, with the same wrappers."
_IMPORT_CURE = (
    "Import it again, with a column for each entry of the environment's observation, and with its actions: see "
    "--action-low, --action-high and --discrete."
)
_UNDEFINED = "a number that is NaN or infinite"
_LOSSLESS = "Record it with jpeg_encoding=False, or with `rlpipe export --format minari`."
_LEAST_JPEG_SPAN = 32  # in levels of a byte. JPEG's errors drown a fainter image, such as a grid of object codes.

_Path = tuple[int | str, ...]  # of a leaf in a nested space


@dataclass(frozen=True)
class Episode:
    obs: Observation  # [T + 1, ...]
    action: np.ndarray  # [T] or [T, D], in our numbering
    reward: np.ndarray  # [T]
    terminated: bool


def require_minari() -> None:
    if not all(map(importlib.util.find_spec, ("minari", "h5py"))):
        raise ConfigError("Minari datasets need rlpipe's `minari` extra.\nRun: pip install 'minari[hdf5]'")


def demonstrations(config: Experiment, spec: EnvSpec) -> Iterator[Episode]:
    """Those of `replay.demonstrations` that have a step. Raises ConfigError unless there is one, and all fit."""
    with _opened(config) as dataset:
        for recorded in _recordings(dataset, config, spec):
            yield _encoded(recorded, spec, dataset.observation_space)


def count_rows(config: Experiment, final_rows: int) -> int:
    """The dataset's steps, and `final_rows` for each episode. It reads no observation."""
    with _opened(config) as dataset:
        return int(dataset.total_steps + final_rows * dataset.total_episodes)


def check_demonstrations(config: Experiment, spec: EnvSpec, warn: Callable[[str], None]) -> None:
    """Read them all. Refuse a dataset that cannot teach this environment, and warn of one that differs from it."""
    with _opened(config) as dataset:
        spans = dict.fromkeys(_jpeg_paths(dataset.observation_space, ()) if dataset.storage.jpeg_encoding else (), 0)
        for recorded in _recordings(dataset, config, spec):
            _encoded(recorded, spec, dataset.observation_space)
            for path in spans:
                spans[path] = max(spans[path], int(np.ptp(reduce(getitem, path, recorded.observations))))
        for path, span in spans.items():
            if span < _LEAST_JPEG_SPAN:
                raise ConfigError(
                    f"stores {_name(path)} as JPEG, which has destroyed it: its values span only {span} of 255 levels, "
                    f"and JPEG changes each by several.\n{_LOSSLESS}"
                )
        recorded_in = dataset.env_spec.id if dataset.env_spec else None
    name = f"replay.demonstrations={config.replay.demonstrations}"
    if spans:
        warn(
            f"{name} stores {' and '.join(map(_name, spans))} as JPEG, Minari's default. Those images differ from the "
            f"environment's, most in small details, so what they teach may not carry over. {_LOSSLESS}"
        )
    if recorded_in and config.env.id and recorded_in != config.env.id.rpartition(":")[2]:
        warn(f"{name} was recorded in {recorded_in}, and this run trains in {config.env.id}. {_CURE}")


@contextlib.contextmanager
def _opened(config: Experiment) -> Iterator[Any]:
    """The dataset. Any error in reading it becomes a ConfigError that names it."""
    require_minari()
    name = f"replay.demonstrations={config.replay.demonstrations}"
    try:
        yield _open(config)
    except ConfigError as error:
        raise ConfigError(f"{name} {error}") from error
    except Exception as error:  # Minari and its formats raise all kinds
        raise ConfigError(f"{name} cannot be read: {describe(error)}.\nCopy or record it again.") from error


def _recordings(dataset: Any, config: Experiment, spec: EnvSpec) -> Iterator[Any]:
    _check_spaces(dataset, config, spec)
    is_empty = True
    for recorded in filter(len, dataset.iterate_episodes()):
        is_empty = False
        yield recorded
    if is_empty:
        raise ConfigError("is empty.\nRecord at least one episode.")


def _jpeg_paths(space: spaces.Space, path: _Path) -> Iterator[_Path]:
    """The leaves that Minari takes for pictures."""
    from minari.dataset.minari_storage import is_image_space

    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _jpeg_paths(inner, (*path, key))
    elif is_image_space(space):
        yield path


def _name(path: _Path) -> str:
    return "obs" + "".join(f"[{key!r}]" for key in path)


def _open(config: Experiment) -> Any:
    import minari
    from minari.storage import get_dataset_path

    name = config.replay.demonstrations or ""
    # On another node the working directory is a copy, somewhere else.
    folders = [Path(base, Path(name).expanduser()) for base in (config.work_dir, ".")]
    for data in (place for folder in folders for place in (folder / "data", folder)):
        if (data / "metadata.json").is_file():
            return minari.MinariDataset(data)
    if not (get_dataset_path(name) / "data").is_dir():
        raise ConfigError(
            f"is no Minari dataset's folder, and no id under {get_dataset_path()}.\n"
            "Fetch one with `minari download`, or write one with `rlpipe import` or `rlpipe export --format minari`."
        )
    return minari.load_dataset(name)


def _check_spaces(dataset: Any, config: Experiment, spec: EnvSpec) -> None:
    env = config.env.model_copy(update={"action_mask": None, "float64": False})
    paths = [leaf.path for leaf in getattr(spec.actions, "leaves", ())]
    found = describe_spaces(dataset.observation_space, _in_order(dataset.action_space, paths), env)
    theirs, ours = ({part.name: part.describe() for part in each.observed_parts} for each in (found, spec))
    cure = _IMPORT_CURE if COLUMNS in dataset.storage.metadata else _CURE
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name) != ours.get(name, "").replace("float64", "float32"):
            raise ConfigError(
                f"has other observations: its {name} is {theirs.get(name, 'absent')}, "
                f"and the environment's is {ours.get(name, 'absent')}.\n{cure}"
            )
    if not _are_alike(found.actions.model_dump(), spec.actions.model_dump()):
        raise ConfigError(f"has other actions: {found.actions}, and the environment's have {spec.actions}.\n{cure}")


def _are_alike(theirs: Any, ours: Any) -> bool:
    """For two descriptions of actions. They may differ in their number types, and so in how a bound is rounded."""
    if isinstance(theirs, dict):
        return theirs.keys() == ours.keys() and all(_are_alike(theirs[k], ours[k]) for k in ours if k != "dtype")
    if isinstance(theirs, tuple):
        return len(theirs) == len(ours) and all(map(_are_alike, theirs, ours))
    return math.isclose(theirs, ours, rel_tol=1e-6) if isinstance(theirs, float) else bool(theirs == ours)


def _in_order(space: spaces.Space, paths: list[_Path]) -> spaces.Space:
    """With each Dict's keys as `paths` have them, since Minari sorts them."""

    def member(key: int | str, inner: spaces.Space) -> spaces.Space:
        return _in_order(inner, [path[1:] for path in paths if path[:1] == (key,)])

    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([member(index, inner) for index, inner in enumerate(space)])
    if not isinstance(space, spaces.Dict):
        return space
    keys = dict.fromkeys([*(str(path[0]) for path in paths if path and path[0] in space.keys()), *space.keys()])  # noqa: SIM118
    return spaces.Dict([(key, member(key, space[key])) for key in keys])


def _encoded(recorded: Any, spec: EnvSpec, space: spaces.Space) -> Episode:
    if spec.action_mask == MASK and MASK not in (recorded.infos or {}):
        raise ConfigError(f"has no {MASK} in its infos, and this run uses one.\nRecord it with its infos.")
    try:
        reward, ends = _column(recorded.rewards, "rewards"), _column(recorded.terminations, "terminations")
        obs = {part.name: _observed(recorded, part, space, bool(ends[-1])) for part in spec.observed_parts}
        if spec.action_mask == MASK:
            obs[MASK] = spec.actions.flat_mask(recorded.infos[MASK], len(reward) + 1).astype(np.uint8)
        episode = Episode(obs, _actions(recorded, spec), reward.astype(np.float32), bool(ends[-1]))
        fault = _fault_of(episode, spec)
    except ValueError as error:
        fault = str(error).removeprefix("has ")
    if fault:
        raise ConfigError(f"has {fault} in episode {recorded.id}.\n{_CURE}")
    return episode


def _column(given: Any, what: str) -> np.ndarray:  # [T] or [T, 1] -> [T]
    if np.size(given) != len(given):
        raise ValueError(f"{what} of shape {list(np.shape(given))}, and not one for each step,")
    return np.ravel(given)


def _observed(recorded: Any, part: ObsPart, space: spaces.Space, terminated: bool) -> np.ndarray:  # [T + 1, *shape]
    given, leaf = np.array(part.select(recorded.observations)), part.select(space)
    try:
        array = as_part(given, part, leaf, len(given))
    except ValueError as error:
        raise ValueError(f"an observation ({part.name}) that does not fit its space ({error})") from error
    if array.dtype.kind == "f":
        is_wrong = undefined(array, part, leaf)
        if is_wrong[: len(array) - terminated].any():
            raise ValueError(_UNDEFINED)
        array[-1] = np.where(is_wrong[-1], array[0], array[-1])  # nothing is learnt from a terminal observation
    return array


def _actions(recorded: Any, spec: EnvSpec) -> np.ndarray:  # [T] or [T, D]
    leaves = getattr(getattr(spec.actions, "discrete", spec.actions), "leaves", None)
    paths = [leaf.path for leaf in leaves] if leaves is not None else [()] * bool(spec.actions.choices)
    if any(np.mod(reduce(getitem, path, recorded.actions), 1).any() for path in paths):
        raise ValueError("a fraction as a discrete action")
    return spec.actions.encode(recorded.actions)


def _fault_of(episode: Episode, spec: EnvSpec) -> str | None:
    obs, action, choices = episode.obs, episode.action, spec.actions.choices
    if {len(part) - 1 for part in obs.values()} | {len(action)} != {len(episode.reward)}:
        return "other than one observation more than it has steps"
    if not (np.isfinite(action).all() and np.isfinite(episode.reward).all()):
        return _UNDEFINED
    for part in spec.parts:
        if part.kind == "discrete" and _is_outside(obs[part.name] - part.shift, part.sizes):
            return f"an observation ({part.name}) outside its space"
    if _is_outside(action.reshape(len(action), -1)[:, : len(choices)], choices):
        return "an action outside its space"
    if (mask := spec.mask_in(obs)) is not None and not spec.actions.allowed(action, mask[:-1]).all():
        return "an action that its mask rules out"
    return None


def _is_outside(values: np.ndarray, sizes: tuple[int, ...]) -> bool:  # [T, K], counted from 0
    return bool(((values < 0) | (values >= sizes)).any())
