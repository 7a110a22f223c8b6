"""The invertible value rescaling of Pohlen et al. (2018)."""

from torch import Tensor

EPSILON = 1e-3


def rescale(x: Tensor) -> Tensor:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + eps x, rearranged so that it does not lose precision near 0."""
    return x / ((x.abs() + 1).sqrt() + 1) + EPSILON * x


def unscale(y: Tensor) -> Tensor:
    """The inverse of `rescale`.

    With u = sqrt(|x| + 1) - 1, |y| = eps u^2 + (1 + 2 eps) u. The root is taken in its conjugate form,
    since the textbook one loses four digits in float32.
    """
    b = 1 + 2 * EPSILON
    u = 2 * y.abs() / (b + (b * b + 4 * EPSILON * y.abs()).sqrt())
    return y.sign() * u * (u + 2)
