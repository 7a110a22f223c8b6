"""Copies to and from a GPU that do not block. One that blocks makes the host wait for all that the GPU has queued."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray | Tensor, device: torch.device | str) -> Tensor:
    """The host may change `values` as soon as this returns, unless `device` is the CPU, where they are not copied."""
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values if values.flags.writeable else values.copy())
    if str(device) == "cpu":
        return values
    return torch.empty_like(values, pin_memory=True).copy_(values).to(device, non_blocking=True)


class Download:
    """Tensors on their way to the host. However many they are, the host waits for them once, when it reads them."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        self._arrived = torch.cuda.Event() if any(tensor.is_cuda for tensor in tensors.values()) else None
        if self._arrived is not None:
            self._arrived.record()

    def tensors(self) -> dict[str, Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tensors

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self.tensors().items()}


class LateDownloads:
    """For values that are only logged, and so are not worth waiting for."""

    def __init__(self) -> None:
        self._last = Download({})

    def exchange(self, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        """On a CPU, these tensors' values. On a GPU, those of the call before, which have had time to arrive."""
        if not any(tensor.is_cuda for tensor in tensors.values()):
            return Download(tensors).arrays()
        earlier, self._last = self._last, Download(tensors)
        return earlier.arrays()
