"""Pure maths on tensors. The names in `__all__` are public."""

from rlpipe.ops.losses import (
    advantage_weights,
    approximate_kl,
    clipped_surrogate,
    expectile_loss,
    huber,
    sequence_priority,
    truncated_surrogate,
)
from rlpipe.ops.rescaling import rescale, unscale
from rlpipe.ops.returns import advantage_learning_target, double_q_value, lambda_return, n_step_return, pick, v_trace
from rlpipe.ops.scan import linear_scan

__all__ = [
    "advantage_learning_target",
    "advantage_weights",
    "approximate_kl",
    "clipped_surrogate",
    "double_q_value",
    "expectile_loss",
    "huber",
    "lambda_return",
    "linear_scan",
    "n_step_return",
    "pick",
    "rescale",
    "sequence_priority",
    "truncated_surrogate",
    "unscale",
    "v_trace",
]
