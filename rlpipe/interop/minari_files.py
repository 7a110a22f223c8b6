"""The files of a new Minari dataset."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from rlpipe.interop.hdf5 import Slices, write_groups


def new_storage(data: Path, name: str, observations: Space, actions: Space, about: dict[str, Any]) -> Any:
    """Create an empty Minari storage in the folder `data`. `about` is added to its metadata."""
    import minari
    from minari.dataset.minari_storage import MinariStorage

    name = re.sub(r"[^\w-]", "_", name)
    dataset_id = name if re.search(r".-v\d+$", name) else f"{name}-v0"
    data = data.absolute()  # Minari cannot measure the size of a relative folder
    storage = MinariStorage.new(data, observations, actions, data_format="hdf5", jpeg_encoding=False)
    storage.update_metadata(about | {"dataset_id": dataset_id, "minari_version": minari.__version__})
    return storage


def fill_storage(
    storage: Any,
    observations: np.ndarray,  # [S + E, ...]
    actions: np.ndarray,  # [S, ...]
    rewards: np.ndarray,  # [S]
    lengths: np.ndarray,  # [E]
    terminated: np.ndarray,  # [E]
) -> None:
    """Write E episodes with S steps in all into an empty storage, at once."""
    terminations, truncations = np.zeros((2, len(rewards)), bool)
    last = lengths.cumsum() - 1
    terminations[last], truncations[last] = terminated, ~terminated
    by_step = {"actions": actions, "rewards": rewards, "terminations": terminations, "truncations": truncations}
    datasets = {"observations": Slices(observations, lengths + 1)}
    datasets |= {name: Slices(array, lengths) for name, array in by_step.items()}
    attributes = {"id": np.arange(len(lengths)), "total_steps": lengths}
    write_groups(storage.data_path / "main_data.hdf5", "episode_", datasets, attributes)
    totals = {"total_episodes": len(lengths), "total_steps": len(rewards), "dataset_size": storage.get_size()}
    storage.update_metadata(totals)
