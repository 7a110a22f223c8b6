"""Least-squares temporal differences (Bradtke and Barto, 1996; for Q, Lagoudakis and Parr, 2003).

If Q is linear in its features, fitted Q evaluation has one fixed point, which is the solution of a linear system.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rlpipe.estimates.task import Fit, variance_of_sum


def fixed_points(
    features: Tensor,  # [N, F], the features of each step
    next_features: Tensor,  # [N, F], the features from which each step's target bootstraps
    reward: Tensor,  # [N]
    discount: Tensor,  # [N]
    weight: Tensor,  # [N]
    asked: Tensor,  # [E, F], the features at which values are wanted
    ridges: Sequence[float],
) -> Iterator[Fit]:
    """Solve the system once for each ridge penalty on the squared coefficients. We add an unpenalised intercept."""
    weight = weight.double() / weight.sum()
    centre = weight.float() @ features

    def extended(x: Tensor) -> Tensor:
        return torch.cat([x - centre, torch.ones(len(x), 1)], 1).double()

    features, asked = extended(features), extended(asked)
    differences = extended(next_features).mul_(-discount[:, None]).add_(features)
    weighted = features.mul_(weight[:, None])
    matrix, vector = weighted.T @ differences, weighted.T @ reward
    penalised = torch.diag((torch.arange(len(matrix)) < len(matrix) - 1).double())
    for ridge in ridges:
        system = matrix + ridge * penalised
        coefficients = torch.linalg.solve(system, vector)
        # The estimate is a weighted sum of the rewards, and these are the weights.
        importance = weighted @ torch.linalg.solve(system.T, asked.mean(0))
        influence = importance * (reward - differences @ coefficients)
        yield Fit((asked @ coefficients).numpy(), variance_of_sum(influence.numpy()) ** 0.5)
