"""Nothing public in torch sees the kernels of a backward pass. Import this late, since it fails if the name is gone."""

from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]
