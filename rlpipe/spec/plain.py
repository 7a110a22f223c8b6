"""Converts a `state_dict` or a call's arguments to JSON and arrays, and back. It keeps types, and uses no pickle."""

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from rlpipe.spec.fragment import Arrays

_COLLECTIONS: dict[str, Callable[..., Any]] = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
# A defaultdict can be saved if one of these makes its default.
_FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, dict, set, deque, Counter)}


def to_plain(value: Any, arrays: Arrays | None = None, path: str = "") -> Any:
    """Convert a value into one that `json.dumps` accepts.

    Arrays and tensors are stored in `arrays` under their paths. If `arrays` is None, they go into the JSON itself. A
    value that only a pickle could hold raises TypeError, which names its path.
    """

    def below(key: Any, item: Any) -> Any:
        return to_plain(item, arrays, f"{path}/{key}" if path else str(key))

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [below(index, item) for index, item in enumerate(value)]
    if isinstance(value, dict):
        pairs = [[to_plain(key), below(key, item)] for key, item in value.items()]
        if isinstance(value, defaultdict) and (factory := value.default_factory):
            if factory not in _FACTORIES.values():
                raise TypeError(f"{path or 'it'} is a defaultdict whose function cannot be saved, unlike int or list")
            return {"type": "dict", "items": pairs, "factory": factory.__name__}
        return {"type": "counter" if isinstance(value, Counter) else "dict", "items": pairs}
    if isinstance(value, tuple | set | frozenset | deque):
        kind = "tuple" if isinstance(value, tuple) else type(value).__name__
        bound = {"maxlen": value.maxlen} if isinstance(value, deque) else {}
        return {"type": kind, "items": [below(index, item) for index, item in enumerate(value)], "options": bound}
    is_tensor = "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
    array = value.detach().cpu().numpy() if is_tensor else value
    if not (isinstance(array, np.ndarray) and array.dtype.kind in "biuf"):
        raise TypeError(
            f"{path or 'it'} is a {type(value).__name__}, and only numbers, text, arrays, tensors and "
            "containers of those can be saved"
        )
    kind = "tensor" if is_tensor else "array"
    if arrays is None:
        return {"type": kind, "dtype": array.dtype.name, "shape": list(array.shape), "items": array.ravel().tolist()}
    while path in arrays:  # the keys 1 and "1" give the same path
        path += "'"
    arrays[path] = array.copy()
    return {"type": kind, "path": path}


def from_plain(plain: Any, arrays: Arrays | None = None) -> Any:
    if isinstance(plain, list):
        return [from_plain(item, arrays) for item in plain]
    if not isinstance(plain, dict):
        return plain
    kind = plain["type"]
    if kind in ("dict", "counter"):
        mapping = {from_plain(key): from_plain(item, arrays) for key, item in plain["items"]}
        if "factory" in plain:
            return defaultdict(_FACTORIES[plain["factory"]], mapping)
        return Counter(mapping) if kind == "counter" else mapping
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](from_plain(plain["items"], arrays), **plain["options"])
    if "path" in plain:
        array = (arrays or {})[plain["path"]].copy()
    else:
        array = np.array(plain["items"], plain["dtype"]).reshape(plain["shape"])
    if kind == "array":
        return array
    import torch

    return torch.from_numpy(array)
