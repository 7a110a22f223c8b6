"""Centres and scales an observation by what the run has seen of it."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.core.spec import ObsPart

_CLIP = 10.0
WIDEST = 8.0  # what a seen range may become, so that a rare value is not blown up by its small deviation


def summarise(x: np.ndarray) -> np.ndarray:  # [N, D] -> [5, D]
    """Each column's count, mean, variance, least and greatest value."""
    x = np.ascontiguousarray(x.T, np.float64)
    return np.stack([np.full(len(x), x.shape[1]), x.mean(1), x.var(1), x.min(1), x.max(1)])


def merged(first: np.ndarray, second: np.ndarray) -> np.ndarray:  # [5, D] each
    """The summary of both sets of rows (Chan et al., 1979), with no digit lost to a large mean."""
    if not (first[0, 0] and second[0, 0]):
        return first if first[0, 0] else second
    count = first[0] + second[0]
    share, gap = second[0] / count, second[1] - first[1]
    variance = (1 - share) * first[2] + share * second[2] + share * (1 - share) * gap**2
    extremes = np.minimum(first[3], second[3]), np.maximum(first[4], second[4])
    return np.stack([count, first[1] + share * gap, variance, *extremes])


class Standardised(nn.Module):
    """One shift and scale for each entry of a vector, or each channel of an image.

    They are buffers, so they reach every runner, checkpoint and export with the weights.
    """

    shift: Tensor
    scale: Tensor
    seen: Tensor

    def __init__(self, part: ObsPart) -> None:
        super().__init__()
        self.part, self.size, width = part, math.prod(part.shape), part.shape[-1]
        dtype = torch.float64 if part.dtype == "float64" else torch.float32
        self.register_buffer("shift", torch.tensor(part.shift, dtype=dtype).expand(width).clone())
        self.register_buffer("scale", torch.tensor(part.scale, dtype=dtype).expand(width).clone())
        self.register_buffer("seen", torch.zeros(5, width, dtype=torch.float64))

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # [N, *shape]
        x = (x - self.shift).mul_(self.scale).clamp_(-_CLIP, _CLIP)
        return x.float() if x.dtype == torch.float64 else x  # autocast narrows it further where needed

    def take_in(self, summary: np.ndarray) -> None:  # [5, width]
        _, mean, variance, low, high = seen = merged(self.seen.cpu().numpy(), summary)
        # An entry that has never varied has no scale to go by.
        spread = np.where(high > low, np.maximum(np.sqrt(variance), (high - low) / WIDEST), 1.0)
        scale = 1 / np.maximum(spread, np.finfo(np.float32).tiny)
        for buffer, value in ((self.seen, seen), (self.shift, mean), (self.scale, scale)):
            buffer.copy_(torch.from_numpy(value))
