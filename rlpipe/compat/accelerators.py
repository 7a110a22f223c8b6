"""Tells whether this process has initialised CUDA or JAX. Neither works in a process that is forked afterwards."""

import sys


def forbid_forking() -> bool:
    torch, bridge = sys.modules.get("torch"), sys.modules.get("jax._src.xla_bridge")
    # JAX has no public way to ask this without starting its backends.
    return bool(torch and torch.cuda.is_initialized()) or bool(getattr(bridge, "_backends", bridge))
