"""The columns of a replay's row, and the memory that a row takes."""

import math
from collections.abc import Mapping

import numpy as np

from rlpipe.compat.lz4_library import lz4_functions
from rlpipe.spec.config import ReplayConfig
from rlpipe.spec.fragment import Column
from rlpipe.spec.spaces import EnvSpec, ObsPart

_LINK_BYTES = 8 + 8
_SMALLEST_COMPRESSED = 1024  # bytes; smaller frames are stored uncompressed
_STATE_OVERHEAD_BYTES = 200  # of the array and the dict entry around a stored state
TREE_BYTES_PER_ROW = 10
_EXPECTED_FRAME_SHARE = 0.4  # of a frame's size that remains after compression; most Atari games need less


def observation_bytes(part: ObsPart) -> int:
    return math.prod(part.stored_shape) * np.dtype(part.dtype).itemsize


def is_compressed(part: ObsPart, compress: bool) -> bool:
    is_frame = part.kind == "image" and part.dtype == "uint8" and math.prod(part.stored_shape) >= _SMALLEST_COMPRESSED
    return compress and is_frame and part.stack > 1 and lz4_functions() is not None


def plain_columns(spec: EnvSpec, notes: Mapping[str, Column]) -> dict[str, Column]:
    """All of a row's columns except the observations."""
    action = spec.actions.blank(1)
    own = {"action": Column(action.shape[1:], action.dtype.name), "reward": Column(), "flags": Column(dtype="uint8")}
    return own | {f"notes:{name}": column for name, column in notes.items()}


def bytes_per_row(spec: EnvSpec, notes: Mapping[str, Column], compress: bool = False, frame_share: float = 0.0) -> int:
    """A compressed frame is counted as `frame_share` of its uncompressed size."""
    sizes = [(observation_bytes(p), is_compressed(p, compress)) for p in spec.parts]
    obs = sum(int(size * frame_share) if compressed else size for size, compressed in sizes)
    return _LINK_BYTES + obs + sum(column.zeros(1).nbytes for column in plain_columns(spec, notes).values())


def expected_row_bytes(spec: EnvSpec, config: ReplayConfig, notes: Mapping[str, Column] | None = None) -> int:
    """An estimate of the host memory that one row takes. Observations that are stored on a GPU do not count."""
    if config.device == "cuda":
        return bytes_per_row(spec, notes or {}) - sum(map(observation_bytes, spec.parts)) + TREE_BYTES_PER_ROW
    return bytes_per_row(spec, notes or {}, config.compress_frames, _EXPECTED_FRAME_SHARE) + TREE_BYTES_PER_ROW


def state_bytes(floats: int) -> int:
    return 4 * floats + _STATE_OVERHEAD_BYTES
