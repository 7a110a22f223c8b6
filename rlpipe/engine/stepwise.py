"""Makes torch run an LSTM as plain operators, one step after the other, which the engine can record and compile.

Otherwise torch calls one operator of oneDNN, whose intermediate results only oneDNN can read.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Stepwise(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.lstm or not torch.backends.mkldnn.enabled:
            return function(*args, **kwargs or {})
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        try:
            return function(*args, **kwargs or {})
        finally:
            torch.backends.mkldnn.enabled = True  # type: ignore[assignment]
