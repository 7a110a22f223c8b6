"""Bootstrapped returns. Time is the first axis, and step t leads from state t to state t + 1."""

import torch
from torch import Tensor

from rlpipe.ops.scan import linear_scan


def n_step_return(reward: Tensor, discount: Tensor, value: Tensor, n: int, final: Tensor | None = None) -> Tensor:
    """The n-step return (Sutton and Barto, 2018, eq. 7.1) from each state, as `[T, ...]`.

    If the n steps would pass the end of an episode or the last row, the return bootstraps from there instead.

    Args:
        reward: `[T, ...]`, of the step from state t to state t + 1.
        discount: `[T, ...]`, 0 where state t + 1 is terminal.
        value: `[T + 1, ...]`, of each state.
        n: The most rewards to sum before bootstrapping.
        final: `[T, ...]`, true where state t is its episode's last, so that no step leaves it.
    """
    target = value
    for _ in range(n):
        longer = reward + discount * target[1:]
        if final is not None:
            longer = torch.where(final, value[:-1], longer)
        target = torch.cat([longer, value[-1:]])
    return target[:-1]


def lambda_return(
    reward: Tensor, discount: Tensor, value: Tensor, lambda_: float, final: Tensor | None = None
) -> Tensor:
    """The lambda-return, as `[T, ...]`. Subtract `value` to get the generalised advantage (Schulman et al., 2016).

    Args:
        reward: `[T, ...]`, of the step from state t to state t + 1.
        discount: `[T, ...]`, 0 where state t + 1 is terminal.
        value: `[T + 1, ...]`, of each state.
        lambda_: 0 gives the one-step return, and 1 the longest.
        final: `[T, ...]`, true where state t is its episode's last. The trace is cut there.
    """
    error, trace = reward + discount * value[1:] - value[:-1], lambda_ * discount
    if final is not None:
        error, trace = error.masked_fill(final, 0), trace.masked_fill(final, 0)
    advantages = list(error.unbind())
    for t in reversed(range(len(reward) - 1)):
        advantages[t] = torch.addcmul(advantages[t], trace[t], advantages[t + 1])
    return torch.stack(advantages) + value[:-1]


def v_trace(
    reward: Tensor, discount: Tensor, value: Tensor, log_ratio: Tensor, lambda_: float, final: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """V-trace's value targets (Espeholt et al., 2018, eq. 1) and the actions' advantages, as `[T, ...]` each.

    Importance weights are truncated at 1. An advantage is not multiplied by its own action's weight, because
    `truncated_surrogate` applies that.

    Args:
        reward: `[T, ...]`, of the step from state t to state t + 1.
        discount: `[T, ...]`, 0 where state t + 1 is terminal.
        value: `[T + 1, ...]`, of each state.
        log_ratio: `[T, ...]`, the action's current log-probability minus its log-probability when it was drawn.
        lambda_: As in `lambda_return`. If all ratios are 1, the value targets equal that function's result.
        final: `[T, ...]`, true where state t is its episode's last. The trace is cut there.
    """
    weight = log_ratio.exp().clamp(max=1)
    error, trace = reward + discount * value[1:] - value[:-1], lambda_ * discount
    if final is not None:
        error, trace = error.masked_fill(final, 0), trace.masked_fill(final, 0)
    correction = linear_scan((weight * trace).flip(0), (weight * error).flip(0)).flip(0)
    return value[:-1] + correction, error + trace * torch.cat([correction[1:], torch.zeros_like(correction[:1])])


def pick(q: Tensor, action: Tensor) -> Tensor:
    """The entry of `q` for each action, as `[...]`.

    Args:
        q: `[..., A]`, such as values or log-probabilities.
        action: `[...]`, int64.
    """
    return q.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def double_q_value(q_online: Tensor, q_target: Tensor) -> Tensor:
    """The target network's value of the online network's best action (van Hasselt et al., 2016), as `[...]`.

    Args:
        q_online: `[..., A]`.
        q_target: `[..., A]`.
    """
    return pick(q_target, q_online.argmax(-1))


def advantage_learning_target(target: Tensor, q_taken: Tensor, q_max: Tensor, alpha: float) -> Tensor:
    """The target of advantage learning (Bellemare et al., 2016), which lowers the value of all but the best action.

    Args:
        target: `[...]`, the ordinary Q-learning target.
        q_taken: `[...]`, the value of the action taken.
        q_max: `[...]`, the value of the best action.
        alpha: How much of the gap between the two values to subtract. It is at least 0 and below 1.
    """
    return target - alpha * (q_max - q_taken).detach()
