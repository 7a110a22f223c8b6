"""A local Minari dataset, read as the episodes of one environment."""

import contextlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.compat import machine
from rlpipe.sources.episodes import Episode as Episode
from rlpipe.sources.episodes import Episodes, Split
from rlpipe.sources.minari_arrays import REWARDS, TERMINATIONS, Fault, Recorded, read_arrays
from rlpipe.sources.reading import as_part, undefined
from rlpipe.sources.spaces import describe_spaces
from rlpipe.spec.actions import Actions, BoxActions, nest
from rlpipe.spec.columns import SAME_COLUMNS, Columns
from rlpipe.spec.config import Experiment
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, describe
from rlpipe.spec.spaces import MASK, EnvSpec, ObsPart

COLUMNS = "rlpipe_columns"  # the key of an imported dataset's metadata that names the table's columns

_CURE = "Record it in this environment, with the same wrappers."
_IMPORT_CURE = (
    "Import it again, with a column for each entry of the environment's observation, and with its actions: see "
    "--categories COLUMN=COUNT, --action-low, --action-high and --discrete."
)
_UNDEFINED = "a number that is NaN or infinite"
_LOSSLESS = "Record it with jpeg_encoding=False, or with `rlpipe export --format minari`."
# JPEG's errors destroy an image whose byte values span less than this, such as a grid of object codes.
_LEAST_JPEG_SPAN = 32
_MOST_CLIPPED = 0.01  # the largest share of a table's actions that may lie outside the bounds of another table

_DEMONSTRATIONS = "replay.demonstrations"
_COPIES_WHILE_READING = 2  # the arrays are held both as they were stored and as a network takes them

_Path = tuple[int | str, ...]  # the path to a leaf in a nested space


def require_minari() -> None:
    if not all(map(importlib.util.find_spec, ("minari", "h5py"))):
        raise ConfigError("Minari datasets need rlpipe's `minari` extra.\nRun: pip install 'minari[hdf5]'")


@dataclass(frozen=True)
class Logs:
    """A dataset that the user has named. Any problem with it raises a ConfigError that includes the user's name for it.

    Attributes:
        key: The setting or the option that names it.
        name: Its folder, or its id.
        work_dir: Where a relative folder is looked for first.
    """

    key: str
    name: str
    work_dir: str = "."

    @classmethod
    def of(cls, config: Experiment) -> "Logs":
        """The run's `data.path`, or else its demonstrations."""
        if config.data.path is not None:
            return cls("data.path", config.data.path, config.work_dir)
        return cls(_DEMONSTRATIONS, config.replay.demonstrations or "", config.work_dir)

    def __str__(self) -> str:
        return f"{self.key}={self.name}"

    def size(self) -> tuple[int, int]:
        """Return how many steps and episodes the dataset holds, from its metadata alone."""
        with self._opened() as dataset:
            return int(dataset.total_steps), int(dataset.total_episodes)

    def spec(self, env: EnvConfig) -> EnvSpec:
        """The dataset's own spaces, interpreted with the settings in `env`."""
        with self._opened() as dataset:
            spec = describe_spaces(dataset.observation_space, dataset.action_space, env)
            return spec.model_copy(update={"columns": _columns(dataset)})

    def has_masks(self) -> bool:
        """Whether its infos hold action masks."""
        with self._opened() as dataset:
            return _has_masks(dataset)

    def read(self, spec: EnvSpec) -> Episodes:
        """Read the episodes for a policy with these spaces, skipping empty ones.

        Raises ConfigError if no episode is left, or if one does not match the spaces.
        """
        with self._opened() as dataset:
            _check_spaces(dataset, spec, may_be_narrower=self.key != _DEMONSTRATIONS)
            _check_size(dataset, spec)
            if spec.action_mask == MASK and len(dataset) and not _has_masks(dataset):
                raise ConfigError(f"has no {MASK} in its infos, and this run uses one.\nRecord it with its infos.")
            keys = [("observations", *part.path) for part in spec.observed_parts]
            keys += [("actions", *path) for path in _action_paths(spec.actions)]
            keys += [("infos", MASK)] * (spec.action_mask == MASK)
            try:
                return _encoded(read_arrays(dataset, keys, bool(_jpegs(dataset))), spec, dataset.observation_space)
            except Fault as fault:
                raise ConfigError(f"has {fault.args[0]} in episode {fault.args[1]}.\n{_CURE}") from None

    def check(self, spec: EnvSpec, env: EnvConfig, warn: Callable[[str], None]) -> Episodes:
        """Like `read`, but also refuse images that JPEG has destroyed, and warn if the dataset differs from `env`."""
        episodes = self.read(spec)
        with self._opened() as dataset:
            jpegs = [part for part in spec.observed_parts if part.path in _jpegs(dataset)]
            for part in jpegs:
                if (span := int(np.ptp(episodes.obs[part.name]))) < _LEAST_JPEG_SPAN:
                    raise ConfigError(
                        f"stores {_name(part.path)} as JPEG, which has destroyed it: its values span only {span} of "
                        f"255 levels, and JPEG changes each by several.\n{_LOSSLESS}"
                    )
            recorded_in = dataset.env_spec.id if dataset.env_spec else None
        if jpegs:
            warn(
                f"{self} stores {' and '.join(_name(part.path) for part in jpegs)} as JPEG, Minari's default. Those "
                "images differ from the environment's, most in small details, so what they teach may not carry over. "
                f"{_LOSSLESS}"
            )
        if recorded_in and env.id and recorded_in != env.id.rpartition(":")[2]:
            warn(f"{self} was recorded in {recorded_in}, and this run plays {env.id}. {_CURE}")
        return episodes

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        require_minari()
        try:
            yield self._open()
        except ConfigError as error:
            raise ConfigError(f"{self} {error}") from error
        except Exception as error:  # Minari and its formats raise all kinds
            raise ConfigError(f"{self} cannot be read: {describe(error)}.\nCopy or record it again.") from error

    def _open(self) -> Any:
        import minari
        from minari.storage import get_dataset_path

        # On another node the working directory is a copy, somewhere else.
        folders = [Path(base, Path(self.name).expanduser()) for base in (self.work_dir, ".")]
        for data in (place for folder in folders for place in (folder / "data", folder)):
            if (data / "metadata.json").is_file():
                return minari.MinariDataset(data)
        if any(folder.is_file() for folder in folders):
            raise ConfigError("is a file, and a dataset is a folder.\nMake one from a table with `rlpipe import`.")
        if not (get_dataset_path(self.name) / "data").is_dir():
            raise ConfigError(
                f"is no Minari dataset's folder, and no id under {get_dataset_path()}.\nFetch one with "
                "`minari download`, or write one with `rlpipe import` or `rlpipe export --format minari`."
            )
        return minari.load_dataset(self.name)


def split_of(config: Experiment, spec: EnvSpec) -> Split:
    """The episodes of `data.path`, split into training and held-out ones as in a run without an environment."""
    return Split.of(Logs.of(config).read(spec), config.data.held_out)


def training_episodes(config: Experiment, spec: EnvSpec) -> Episodes:
    """The episodes of `data.path` that a run learns from. If it has an environment to evaluate in, none is held out."""
    if not config.env.is_none:
        return Logs.of(config).read(spec)
    split = split_of(config, spec)
    return split.episodes.select(split.training)


def demonstrations(config: Experiment, spec: EnvSpec) -> Iterator[Episode]:
    """The episodes of `replay.demonstrations`, one by one."""
    return iter(Logs.of(config).read(spec))


def count_rows(config: Experiment, final_rows: int) -> int:
    """The number of steps in the dataset, plus `final_rows` for each episode. This reads only the metadata."""
    steps, episodes = Logs.of(config).size()
    return steps + final_rows * episodes


def check_demonstrations(config: Experiment, spec: EnvSpec, warn: Callable[[str], None]) -> None:
    Logs.of(config).check(spec, config.env, warn)


def _columns(dataset: Any) -> Columns | None:
    saved = dataset.storage.metadata.get(COLUMNS)
    return None if saved is None else Columns.model_validate(saved)


def _has_masks(dataset: Any) -> bool:
    return bool(len(dataset)) and MASK in (dataset[0].infos or {})


def _jpegs(dataset: Any) -> list[_Path]:
    return list(_jpeg_paths(dataset.observation_space, ())) if dataset.storage.jpeg_encoding else []


def _jpeg_paths(space: spaces.Space, path: _Path) -> Iterator[_Path]:
    """The paths of the leaves that Minari treats as images."""
    from minari.dataset.minari_storage import is_image_space

    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _jpeg_paths(inner, (*path, key))
    elif is_image_space(space):
        yield path


def _name(path: _Path) -> str:
    return "obs" + "".join(f"[{key!r}]" for key in path)


def _check_size(dataset: Any, spec: EnvSpec) -> None:
    row_bytes = sum(part.blank(1).nbytes for part in spec.parts) + spec.actions.blank(1).nbytes + 8  # 8: the reward
    rows, memory = dataset.total_steps + dataset.total_episodes, machine.memory_bytes()
    if (needed := _COPIES_WHILE_READING * rows * row_bytes) > memory:
        raise ConfigError(
            f"has {dataset.total_steps:,} steps, which need {needed / 1e9:,.1f} GB of memory to be read, and this "
            f"machine has {memory / 1e9:,.1f} GB.\nUse a smaller dataset, or a machine with more memory."
        )


def _check_spaces(dataset: Any, spec: EnvSpec, may_be_narrower: bool) -> None:
    """Raise ConfigError unless the dataset's spaces match `spec`.

    With `may_be_narrower`, the action bounds of an imported table need only lie within ours, since a table does not
    record the true bounds. If ours come from a table too, `_check_amounts` judges the actions themselves.
    """
    env = EnvConfig(kind="gym", id="any", action_mask=None, factored_actions=hasattr(spec.actions, "leaves"))
    action_space = _in_order(dataset.action_space, _action_paths(spec.actions))
    found = describe_spaces(dataset.observation_space, action_space, env)
    theirs, ours = ({part.name: part.describe() for part in each.observed_parts} for each in (found, spec))
    columns = _columns(dataset)
    cure = _CURE if columns is None else _IMPORT_CURE
    whose = "the environment's" if spec.columns is None else "the policy's"
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name) != ours.get(name, "").replace("float64", "float32"):
            raise ConfigError(
                f"has other observations: its {name} is {theirs.get(name, 'absent')}, "
                f"and {whose} is {ours.get(name, 'absent')}.\n{cure}"
            )
    fits = may_be_narrower and columns is not None and _bounds_suit(found.actions, spec)
    if not (fits or _are_alike(found.actions.model_dump(), spec.actions.model_dump())):
        raise ConfigError(f"has other actions: {found.actions}, and {whose} have {spec.actions}.\n{cure}")
    if spec.columns and (conflict := spec.columns.conflict(columns)):
        raise ConfigError(f"does not mean what the policy's logs meant: {conflict}.\n{SAME_COLUMNS}")


def _bounds_suit(logged: Actions, spec: EnvSpec) -> bool:
    if not (isinstance(logged, BoxActions) and isinstance(ours := spec.actions, BoxActions) and logged.n == ours.n):
        return False
    with np.errstate(over="ignore"):  # an imported table's bounds are rounded to float32
        gaps = np.diff(np.array([ours.low, logged.low, logged.high, ours.high], np.float32), axis=0)
    return spec.columns is not None or bool((gaps >= 0).all())


def _check_amounts(logged: np.ndarray, actions: BoxActions) -> None:  # [S, ...]
    """Two logs of one plant rarely have the same extremes, so a few actions may be clipped to the policy's bounds."""
    amounts, (low, high) = logged.reshape(len(logged), -1), np.array([actions.low, actions.high], np.float32)
    if (share := ((amounts < low) | (amounts > high)).any(1).mean()) > _MOST_CLIPPED:
        raise ConfigError(
            f"has {share:.0%} of its actions outside the policy's bounds, {low.tolist()} to {high.tolist()}.\n"
            "Import the policy's own table with an --action-low and --action-high that cover both, and train again."
        )


def _are_alike(theirs: Any, ours: Any) -> bool:
    """Whether two dumps of action spaces match. Their dtypes may differ, and so may the rounding of their bounds."""
    if isinstance(theirs, dict):
        return theirs.keys() == ours.keys() and all(_are_alike(theirs[k], ours[k]) for k in ours if k != "dtype")
    if isinstance(theirs, tuple):
        return len(theirs) == len(ours) and all(map(_are_alike, theirs, ours))
    return math.isclose(theirs, ours, rel_tol=1e-6) if isinstance(theirs, float) else bool(theirs == ours)


def _in_order(space: spaces.Space, paths: list[_Path]) -> spaces.Space:
    """The space with each Dict's keys in the order of `paths`, since Minari sorts them."""

    def member(key: int | str, inner: spaces.Space) -> spaces.Space:
        return _in_order(inner, [path[1:] for path in paths if path[:1] == (key,)])

    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([member(index, inner) for index, inner in enumerate(space)])
    if not isinstance(space, spaces.Dict):
        return space
    keys = dict.fromkeys([*(str(path[0]) for path in paths if path and path[0] in space.keys()), *space.keys()])  # noqa: SIM118
    return spaces.Dict([(key, member(key, space[key])) for key in keys])


def _action_paths(actions: Actions) -> list[_Path]:
    return [leaf.path for leaf in actions.leaves] if hasattr(actions, "leaves") else [()]


def _encoded(recorded: Recorded, spec: EnvSpec, space: spaces.Space) -> Episodes:
    arrays, lengths, actions = recorded.arrays, recorded.lengths, spec.actions
    terminated = arrays[TERMINATIONS][lengths.cumsum() - 1].astype(bool)
    obs = {part.name: _observed(recorded, part, part.select(space), terminated) for part in spec.observed_parts}
    if spec.action_mask == MASK:
        try:
            obs[MASK] = actions.flat_mask(arrays["infos", MASK], int((lengths + 1).sum())).astype(np.uint8)
        except ValueError as error:
            raise Fault(f"a mask that {error}", recorded.ids[0]) from error
    for path in _action_paths(getattr(actions, "discrete", actions)) if actions.choices else ():
        _refuse(recorded, np.mod(arrays["actions", *path], 1) != 0, "a fraction as a discrete action")
    leaves = [arrays["actions", *path] for path in _action_paths(actions)]
    if spec.columns and isinstance(actions, BoxActions):
        _check_amounts(leaves[0], actions)
    action = actions.encode(nest(actions.leaves, leaves) if hasattr(actions, "leaves") else leaves[0])
    with np.errstate(over="ignore"):
        episodes = Episodes(obs, action, arrays[REWARDS].astype(np.float32), lengths, terminated)
    for array in (episodes.action, episodes.reward):
        _refuse(recorded, ~np.isfinite(array), _UNDEFINED)
    chosen = action.reshape(len(action), -1)[:, : len(actions.choices)]
    _refuse(recorded, _is_outside(chosen, actions.choices), "an action outside its space")
    if (mask := spec.mask_in(obs)) is not None:
        _refuse(recorded, ~actions.allowed(action, mask[episodes.rows]), "an action that its mask rules out")
    return episodes


def _observed(recorded: Recorded, part: ObsPart, leaf: Any, terminated: np.ndarray) -> np.ndarray:  # [S + E, *shape]
    given, last = recorded.arrays["observations", *part.path], (recorded.lengths + 1).cumsum() - 1
    try:
        array = as_part(given, part, leaf, len(given))
    except ValueError:
        for number, rows in zip(recorded.ids, np.split(given, last[:-1] + 1), strict=True):
            try:
                as_part(rows, part, leaf, len(rows))
            except ValueError as error:
                raise Fault(f"an observation ({part.name}) that does not fit its space ({error})", number) from error
        raise
    if part.kind == "discrete":
        _refuse(
            recorded, _is_outside(array - part.shift, part.sizes), f"an observation ({part.name}) outside its space"
        )
    elif array.dtype.kind == "f" and not np.isfinite(array).all():
        # Nothing is learnt from a terminal observation, so an invalid value in one is replaced by the value from the
        # episode's first observation.
        is_wrong, ends, firsts = undefined(array, part, leaf), last[terminated], (last - recorded.lengths)[terminated]
        array[ends], is_wrong[ends] = np.where(is_wrong[ends], array[firsts], array[ends]), False
        _refuse(recorded, is_wrong, _UNDEFINED)
    return array


def _refuse(recorded: Recorded, is_wrong: np.ndarray, what: str) -> None:  # [S, ...] or [S + E, ...]
    if is_wrong.any():
        rows = recorded.lengths + (len(is_wrong) > recorded.lengths.sum())
        first = is_wrong.reshape(len(is_wrong), -1).any(1).argmax()
        raise Fault(what, recorded.ids[rows.cumsum().searchsorted(first, "right")])


def _is_outside(values: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:  # [N, K], counted from 0 -> [N, K]
    return np.asarray((values < 0) | (values >= sizes))
