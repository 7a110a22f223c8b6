"""Non-blocking copies between the host and a GPU.

A blocking copy would make the host wait for all the work that is already queued on the GPU.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray | Tensor, device: torch.device | str) -> Tensor:
    """Return `values` as a tensor on `device`, without waiting for the GPU.

    The caller may change `values` as soon as this returns, unless `device` is the CPU. There, the result may share its
    memory with `values`.
    """
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values if values.flags.writeable else values.copy())
    if str(device) == "cpu":
        return values
    return torch.empty_like(values, pin_memory=True).copy_(values).to(device, non_blocking=True)


class Download:
    """Starts copying tensors to the host. The host waits only once for all of them, when it reads them."""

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
    """Downloads tensors one call late, for values that are only logged and so are not worth waiting for."""

    def __init__(self) -> None:
        self._last = Download({})

    def exchange(self, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        """Start downloading `tensors`, and return the previous call's values, which have had time to arrive.

        If none of the tensors is on a GPU, there is nothing to wait for, so their own values are returned.
        """
        if not any(tensor.is_cuda for tensor in tensors.values()):
            return Download(tensors).arrays()
        earlier, self._last = self._last, Download(tensors)
        return earlier.arrays()
