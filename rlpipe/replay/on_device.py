"""Stores a replay's observations in GPU memory.

Each observation is uploaded once. To gather a batch's observations, the host then uploads only their indices.
"""

import numpy as np
import torch
from torch import Tensor

from rlpipe.replay.sizes import observation_bytes
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import RunError
from rlpipe.spec.spaces import EnvSpec, ObsPart

# `replay.device=auto` uses at most this share of a GPU's free memory, which leaves the rest for the updates.
_AUTO_SHARE = 0.5


def replay_device(config: Experiment, spec: EnvSpec, capacity: int) -> str | None:
    """Return the device on which a learner stores `capacity` rows of observations, or None for host memory."""
    wanted, share = config.replay.device, config.cluster.num_gpus_per_learner
    # Hindsight relabelling reads goals on the host. Copying them back from the GPU would wait for all queued updates,
    # so `auto` keeps the observations on the host.
    if wanted == "cpu" or not share or (wanted == "auto" and config.replay.hindsight):
        return None
    row_bytes, (free, total) = sum(map(observation_bytes, spec.parts)), torch.cuda.mem_get_info()
    if wanted == "auto":
        return "cuda" if capacity * row_bytes <= _AUTO_SHARE * min(free, share * total) else None
    if capacity * row_bytes > free:
        raise RunError(
            f"replay.device=cuda needs {capacity * row_bytes / 1e9:,.1f} GB on a learner's GPU, which has "
            f"{free / 1e9:,.1f} GB free.\nLower replay.capacity, or use replay.device=cpu."
        )
    return "cuda"


class OnDevice:
    """Stores one part of the observations on a device. Like the NumPy array it replaces, it is indexed by slot.

    It holds raw bytes, since torch cannot index every dtype that an observation may have.
    """

    def __init__(self, slots: int, part: ObsPart, device: str) -> None:
        self._part, self._dtype = part, torch.from_numpy(np.zeros(0, part.dtype)).dtype
        self._rows = torch.zeros(slots, observation_bytes(part), dtype=torch.uint8, device=device)

    def __setitem__(self, slots: np.ndarray, obs: np.ndarray) -> None:  # [...], [..., *stored_shape]
        rows = np.ascontiguousarray(obs, self._part.dtype).view(np.uint8).reshape(slots.size, self._rows.shape[1])
        self._rows.index_copy_(0, self._upload(slots.ravel(), torch.int64), self._upload(rows, torch.uint8))

    def __getitem__(self, slots: np.ndarray) -> np.ndarray:  # [N] -> [N, *stored_shape]
        return self._take(slots).cpu().numpy().reshape(-1, *self._part.stored_shape)

    def stacks(self, history: np.ndarray) -> Tensor:  # slots [stack, N], oldest first -> [N, *shape]
        frames = self._take(history.ravel()).view(*history.shape, -1)  # [stack, N, P]
        return frames.permute(1, 2, 0).contiguous().view(-1, *self._part.shape)

    def _take(self, slots: np.ndarray) -> Tensor:  # [N] -> [N, P]
        return self._rows.index_select(0, self._upload(slots, torch.int64)).view(self._dtype)

    def _upload(self, array: np.ndarray, dtype: torch.dtype) -> Tensor:
        """Upload through pinned memory, so that the host does not wait for the updates queued before the copy."""
        staged = torch.empty(array.shape, dtype=dtype, pin_memory=self._rows.is_cuda)
        staged.numpy()[...] = array
        return staged.to(self._rows.device, non_blocking=True)
