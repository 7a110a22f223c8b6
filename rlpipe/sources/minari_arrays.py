"""Reads the arrays of a Minari dataset, with all episodes concatenated.

Minari's own loader takes about 2 ms for each episode, however short it is. So this module has two faster readers, and
uses Minari's only for what they cannot read: JPEG images, nested masks and formats other than HDF5.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import optree

from rlpipe.spec.errors import ConfigError

Key = tuple[int | str, ...]  # an array's place in an episode, such as ("observations", "camera")

REWARDS, TERMINATIONS, _TRUNCATIONS = ("rewards",), ("terminations",), ("truncations",)
_ROOT_BYTES = 64  # the largest size of the root group's header
_SPOT_CHECKS = 32  # the number of episodes whose position in the file is verified


class Fault(ValueError):
    """A problem in a dataset. The arguments are its description and the number of the episode."""


@dataclass(frozen=True)
class Recorded:
    """A dataset's arrays as they were recorded, without the episodes that have no step."""

    arrays: dict[Key, Any]  # [S + E, ...] for observations and infos, and [S, ...] for the rest
    lengths: np.ndarray  # [E]
    ids: np.ndarray  # [E], the episodes' numbers in the dataset


def read_arrays(dataset: Any, keys: Sequence[Key], has_jpeg: bool) -> Recorded:
    """Read the rewards, the terminations and the arrays at `keys`. Raises Fault if one has the wrong length."""
    import h5py

    keys = [REWARDS, TERMINATIONS, *keys]
    if dataset.storage.FORMAT == "hdf5" and not has_jpeg and len(dataset):
        path = Path(dataset.storage.data_path, "main_data.hdf5")
        with h5py.File(path, "r") as file:
            if all(isinstance(file.get(_name(0, key)), h5py.Dataset) for key in keys):
                whole = _read_at_once(file, path, keys, len(dataset), dataset.total_steps)
                return whole or _joined(_read_each(file, keys, len(dataset)), keys)
    episodes = ([reduce(getitem, key, vars(episode)) for key in keys] for episode in filter(len, dataset))
    return _joined(episodes, keys)


def _name(episode: int, key: Key) -> str:
    return "/".join([f"episode_{episode}", *(f"_index_{part}" if isinstance(part, int) else part for part in key)])


def _extra_rows(key: Key) -> int:
    return int(key[0] in ("observations", "infos"))


def _read_at_once(file: Any, path: Path, keys: list[Key], episodes: int, steps: int) -> Recorded | None:
    """Read each array of all episodes in one go, or return None if the file is not laid out for that.

    `rlpipe import` writes the episodes' arrays of each kind next to each other, and puts the root group last. So if
    anything follows the root group, the file has been changed since.
    """
    import h5py

    if path.stat().st_size - h5py.h5o.get_info(file.id).addr > _ROOT_BYTES:
        return None
    arrays, offsets = {}, {}
    for key in [*keys, _TRUNCATIONS]:
        first, rows = file[_name(0, key)], steps + episodes * _extra_rows(key)
        shape, offsets[key] = (rows, *first.shape[1:]), first.id.get_offset()
        if offsets[key] is None or offsets[key] + math.prod(shape) * first.dtype.itemsize > path.stat().st_size:
            return None
        arrays[key] = np.fromfile(path, first.dtype, math.prod(shape), offset=offsets[key]).reshape(shape)
    ends = 1 + np.flatnonzero(arrays[TERMINATIONS] | arrays[_TRUNCATIONS])
    if len(ends) != episodes or ends[-1] != steps:
        return None
    lengths = np.diff(ends, prepend=0)
    for episode in np.unique(np.linspace(0, episodes - 1, _SPOT_CHECKS).astype(int)).tolist():
        for key, array in arrays.items():
            stored, start = file[_name(episode, key)], ends[episode] - lengths[episode] + episode * _extra_rows(key)
            expected = offsets[key] + start * array[:1].nbytes, lengths[episode] + _extra_rows(key)
            if (stored.id.get_offset(), len(stored)) != expected:
                return None
    return Recorded(arrays, lengths, np.arange(episodes))


def _read_each(file: Any, keys: list[Key], episodes: int) -> Iterator[list[Any]]:
    """Read the episodes one by one through h5py's low-level interface, which creates far fewer Python objects."""
    from h5py import h5d, h5s

    for episode in range(episodes):
        arrays = []
        for key in keys:
            stored = h5d.open(file.id, _name(episode, key).encode())
            arrays.append(np.empty(stored.shape, stored.dtype))
            stored.read(h5s.ALL, h5s.ALL, arrays[-1])
        yield arrays


def _joined(episodes: Iterator[list[Any]], keys: list[Key]) -> Recorded:
    kept, ids = [], []
    for number, arrays in enumerate(episodes):
        if not (steps := len(arrays[0])):
            continue
        for place, key in enumerate(keys):
            if key in (REWARDS, TERMINATIONS):
                if np.size(arrays[place]) != steps:
                    shape = list(np.shape(arrays[place]))
                    raise Fault(f"{key[0]} of shape {shape}, and not one for each step,", number)
                arrays[place] = np.ravel(arrays[place])
            elif not isinstance(arrays[place], dict) and len(arrays[place]) != steps + _extra_rows(key):
                raise Fault("other than one observation more than it has steps", number)
        kept.append(arrays)
        ids.append(number)
    if not kept:
        raise ConfigError("is empty.\nRecord at least one episode.")
    whole = {key: _concatenated(column) for key, column in zip(keys, zip(*kept, strict=True), strict=True)}
    return Recorded(whole, np.array([len(arrays[0]) for arrays in kept]), np.array(ids))


def _concatenated(pieces: Sequence[Any]) -> Any:
    if isinstance(pieces[0], dict):  # a mask with several parts
        return optree.tree_map(lambda *leaves: np.concatenate(leaves), *pieces)
    return np.concatenate(pieces)
