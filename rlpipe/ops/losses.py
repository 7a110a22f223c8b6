"""Objectives and penalties. Each returns one value for each item, and the caller weights and averages them."""

import torch
from torch import Tensor


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """PPO's objective (Schulman et al., 2017, eq. 7), which gives no gain for moving the ratio beyond 1 ± clip.

    Args:
        log_ratio: `[...]`, the action's current log-probability minus its log-probability when it was drawn.
        advantage: `[...]`.
        clip: The paper's epsilon.
    """
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def truncated_surrogate(log_prob: Tensor, log_ratio: Tensor, advantage: Tensor) -> Tensor:
    """The policy gradient objective, with importance weights truncated at 1 for policy lag (Espeholt et al., 2018).

    Args:
        log_prob: `[...]`, the action's log-probability now.
        log_ratio: `[...]`, `log_prob` minus the action's log-probability when it was drawn.
        advantage: `[...]`.
    """
    return log_ratio.detach().exp().clamp(max=1) * advantage * log_prob


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An unbiased estimate of KL(old, new) that is never negative (Schulman, 2020).

    Args:
        log_ratio: `[...]`, the new log-probability minus the old one, for actions that the old policy drew.
    """
    return log_ratio.expm1() - log_ratio


def huber(error: Tensor, delta: float) -> Tensor:
    """The Huber loss (Huber, 1964): half the squared error up to `delta`, and linear beyond it.

    Args:
        error: `[...]`.
        delta: Where the slope stops growing.
    """
    size = error.abs()
    slope = size.clamp(max=delta)
    return slope * (size - 0.5 * slope)


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """The asymmetric square whose minimum is an expectile (Kostrikov et al., 2022, section 4.1).

    Args:
        error: `[...]`, the sample less the estimate.
        expectile: The weight of a positive error. A negative one has 1 less this.
    """
    return (expectile - (error < 0).float()).abs() * error.square()


def advantage_weights(advantage: Tensor, inverse_temperature: float, most: float) -> Tensor:
    """The weights of advantage-weighted regression (Peng et al., 2019), `[B]`, whatever the unit of the rewards.

    Args:
        advantage: `[B]`. It is divided by its standard deviation.
        inverse_temperature: The factor on it in the exponent.
        most: The largest weight.
    """
    deviation = (advantage - advantage.mean()).square().mean().sqrt()
    return (inverse_temperature * advantage / (deviation + 1e-8)).exp().clamp(max=most)


def sequence_priority(error: Tensor, mask: Tensor, eta: float) -> Tensor:
    """R2D2's mixture of a sequence's largest and mean error (Kapturowski et al., 2019, section 2.3), as `[...]`.

    Args:
        error: `[T, ...]`, the absolute TD errors.
        mask: `[T, ...]`, true for the steps that count.
        eta: The weight of the largest error. The mean error gets the rest.
    """
    error = error * mask
    return eta * error.amax(0) + (1 - eta) * error.sum(0) / mask.sum(0).clamp(min=1)
