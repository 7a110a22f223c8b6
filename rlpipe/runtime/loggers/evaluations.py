"""The rows of metrics.jsonl repeat an evaluation until the next. A chart gets it once, at its policy's step."""

from rlpipe.runtime.reporter import is_optional, without_policy
from rlpipe.spec import metrics
from rlpipe.store.history import Values

# Not all of evaluation/, where a callback may log too.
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
    """The row, without its evaluation if the row before had the same."""
    is_new = any(is_evaluation(name) and before.get(name) != value for name, value in row.items())
    return {name: value for name, value in row.items() if is_new or not is_evaluation(name)}
