"""The numbers that `env.info_keys` asks for."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rlpipe.core.errors import RunError
from rlpipe.core.metrics import Tally


def tally_info(tally: Tally, info: dict[str, Any], keys: Iterable[str], counted: np.ndarray, prefix: str = "") -> None:
    """Add the values that a vector step's `counted` copies [B] gave."""
    for key in keys:
        if key in info:
            try:
                values = np.asarray(info[key][counted & info.get(f"_{key}", True)], float)
            except (TypeError, ValueError, KeyError) as error:
                raise RunError(f"info[{key!r}] is not a number.\nTake it out of env.info_keys.") from error
            tally.add(prefix + key, float(values.sum()), values.size)
