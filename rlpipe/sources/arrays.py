"""Moves arrays between NumPy and a simulator that works in torch or JAX, on any device. It imports neither."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import optree


def _is_tensor(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def as_numpy(value: Any, dtype: Any = None) -> np.ndarray:
    """Copy a value into a NumPy array. It always copies, because a simulator may reuse its memory at the next step."""
    if type(value) is not np.ndarray and _is_tensor(value):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    return np.array(value, dtype)


def converter_like(observations: Any) -> Callable[[Any], Any]:
    """A function that converts nested NumPy arrays to the array library and the device of these observations."""
    example = next(iter(optree.tree_leaves(observations)), None)
    if _is_tensor(example):
        torch, device = sys.modules["torch"], example.device  # type: ignore[union-attr]
        return lambda nest: optree.tree_map(lambda array: torch.tensor(array, device=device), nest)
    if (jax := sys.modules.get("jax")) and isinstance(example, jax.Array):
        return lambda nest: jax.device_put(nest, example.device)
    return lambda nest: nest


def row_of(batch: Any, row: int) -> Any:
    """One row of a nest of batched arrays."""
    return batch[row] if isinstance(batch, np.ndarray) else optree.tree_map(lambda array: array[row], batch)
