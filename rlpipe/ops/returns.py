"""Bootstrapped returns. Time is the first axis, and step t leads from state t to state t + 1."""

import torch
from torch import Tensor


def n_step_return(
    reward: Tensor,  # [T, ...]
    discount: Tensor,  # [T, ...], 0 where state t + 1 is terminal
    value: Tensor,  # [T + 1, ...]
    n: int,
    final: Tensor | None = None,  # [T, ...], state t is its episode's last, so no step leaves it
) -> Tensor:  # [T, ...]
    """A window that meets an episode's last state, or the last row, bootstraps from there."""
    target = value
    for _ in range(n):
        longer = reward + discount * target[1:]
        if final is not None:
            longer = torch.where(final, value[:-1], longer)
        target = torch.cat([longer, value[-1:]])
    return target[:-1]


def lambda_return(
    reward: Tensor,  # [T, ...]
    discount: Tensor,  # [T, ...], 0 where state t + 1 is terminal
    value: Tensor,  # [T + 1, ...]
    lambda_: float,
    final: Tensor | None = None,  # [T, ...], as in `n_step_return`
) -> Tensor:  # [T, ...]
    """Less `value`, this is the generalised advantage estimate. No trace passes an episode's last state."""
    advantage, trace = reward + discount * value[1:] - value[:-1], lambda_ * discount
    if final is not None:
        advantage, trace = advantage.masked_fill(final, 0), trace.masked_fill(final, 0)
    for t in reversed(range(len(reward) - 1)):
        advantage[t].addcmul_(trace[t], advantage[t + 1])
    return advantage + value[:-1]


def pick(q: Tensor, action: Tensor) -> Tensor:  # [..., A], [...] -> [...]
    return q.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def double_q_value(q_online: Tensor, q_target: Tensor) -> Tensor:  # [..., A], [..., A] -> [...]
    """The online network picks the action and the target network prices it."""
    return pick(q_target, q_online.argmax(-1))
