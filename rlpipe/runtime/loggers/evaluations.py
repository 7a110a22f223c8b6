"""Removes repeated evaluations from the rows that are charted.

The rows of metrics.jsonl repeat an evaluation until the next one. A chart should show it only once, at the step of the
evaluated policy.
"""

from rlpipe.runtime.reporter import is_optional, without_policy
from rlpipe.spec import metrics
from rlpipe.store.history import Values

# The names are listed one by one, because a callback may also log under evaluation/.
_NAMES = (
    metrics.EVAL_RETURN,
    metrics.EVAL_LENGTH,
    metrics.EVAL_SUCCESS,
    metrics.EVAL_STEPS,
    metrics.EVAL_BEST,
    metrics.EVAL_FAILED,
    metrics.EVAL_HELD_OUT,
)


def is_evaluation(name: str) -> bool:
    return without_policy(name) in _NAMES or is_optional(name)


def without_repeat(row: Values, before: Values) -> Values:
    """Return the row, without its evaluation metrics if the previous row had the same ones."""
    is_new = any(is_evaluation(name) and before.get(name) != value for name, value in row.items())
    return {name: value for name, value in row.items() if is_new or not is_evaluation(name)}
