"""A local Minari dataset, read as the episodes of one environment."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.compat import machine
from rlpipe.sources.episodes import Episode, Episodes, Split
from rlpipe.sources.minari_arrays import Fault, read_arrays
from rlpipe.sources.minari_episodes import episodes_of
from rlpipe.sources.minari_spaces import CURE, LeafPath, action_paths, check_spaces
from rlpipe.sources.spaces import describe_spaces
from rlpipe.spec.columns import Columns
from rlpipe.spec.config import Experiment
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, describe
from rlpipe.spec.resources import COPIES_TO_READ
from rlpipe.spec.spaces import MASK, EnvSpec

COLUMNS = "rlpipe_columns"  # the key of an imported dataset's metadata that names the table's columns

_LOSSLESS = "Record it with jpeg_encoding=False, or with `rlpipe export --format minari`."
# JPEG's errors destroy an image whose byte values span less than this, such as a grid of object codes.
_LEAST_JPEG_SPAN = 32

_DEMONSTRATIONS = "replay.demonstrations"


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
            check_spaces(dataset, _columns(dataset), spec, may_be_narrower=self.key != _DEMONSTRATIONS)
            _check_size(dataset, spec)
            if spec.action_mask == MASK and len(dataset) and not _has_masks(dataset):
                raise ConfigError(f"has no {MASK} in its infos, and this run uses one.\nRecord it with its infos.")
            keys = [("observations", *part.path) for part in spec.observed_parts]
            keys += [("actions", *path) for path in action_paths(spec.actions)]
            keys += [("infos", MASK)] * (spec.action_mask == MASK)
            try:
                return episodes_of(read_arrays(dataset, keys, bool(_jpegs(dataset))), spec, dataset.observation_space)
            except Fault as fault:
                raise ConfigError(f"has {fault.args[0]} in episode {fault.args[1]}.\n{CURE}") from None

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
            warn(f"{self} was recorded in {recorded_in}, and this run plays {env.id}. {CURE}")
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


def _jpegs(dataset: Any) -> list[LeafPath]:
    return list(_jpeg_paths(dataset.observation_space, ())) if dataset.storage.jpeg_encoding else []


def _jpeg_paths(space: spaces.Space, path: LeafPath) -> Iterator[LeafPath]:
    """The paths of the leaves that Minari treats as images."""
    from minari.dataset.minari_storage import is_image_space

    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _jpeg_paths(inner, (*path, key))
    elif is_image_space(space):
        yield path


def _name(path: LeafPath) -> str:
    return "obs" + "".join(f"[{key!r}]" for key in path)


def _check_size(dataset: Any, spec: EnvSpec) -> None:
    row_bytes = sum(part.blank(1).nbytes for part in spec.parts) + spec.actions.blank(1).nbytes + 8  # 8: the reward
    rows, memory = dataset.total_steps + dataset.total_episodes, machine.memory_bytes()
    if (needed := COPIES_TO_READ * rows * row_bytes) > memory:
        raise ConfigError(
            f"has {dataset.total_steps:,} steps, which need {needed / 1e9:,.1f} GB of memory to be read, and this "
            f"machine has {memory / 1e9:,.1f} GB.\nUse a smaller dataset, or a machine with more memory."
        )
