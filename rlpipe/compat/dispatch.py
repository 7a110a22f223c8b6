"""torch's private `TorchDispatchMode`, since no public API sees the kernels of a backward pass.

Import this module only when it is needed, because the import fails if torch has removed the name.
"""

from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]
