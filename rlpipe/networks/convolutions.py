"""The convolutional stacks of `small_cnn`, `nature_cnn` and `impala_cnn`, and optional pooled filters and keypoints."""

import torch
from torch import Tensor, nn

from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.errors import ConfigError

LARGEST_GRID = 16  # the longest side, in cells, at which an image is treated as a grid
# The shortest image side for which a stack that begins with an 8x8 kernel still has an output after its third layer.
_SMALLEST_FOR_8X8 = 36
# The few pooled features are concatenated with hundreds of others, so they are amplified by this factor.
_POOLED_GAIN = 3
_KEYPOINT_RANGE = 6  # the coordinate of an image's edge. It is large, since a few pixels often decide what to do.
_FAINTEST_KEYPOINT = 1e-3  # a filter whose weights sum to less than this points towards the image's centre


def convolutions(config: NetworkConfig, shape: tuple[int, ...]) -> tuple[nn.Sequential, int]:
    """Return the stack for images of `shape` [H, W, C], and the default width of the dense layer after it."""
    name, side, channels = config.encoder, min(shape[:2]), shape[2]
    if config.conv_filters is not None:
        for _, kernel, stride in config.conv_filters:
            if side < kernel:
                raise ConfigError(
                    f"network.conv_filters leave nothing of {shape[0]}x{shape[1]} images.\n"
                    "Use smaller kernels or strides."
                )
            side = (side - kernel) // stride + 1
        return _plain(channels, config.conv_filters), 256
    if name == "impala_cnn":
        return _impala(channels), 256
    if name == "nature_cnn":
        if side < _SMALLEST_FOR_8X8:
            raise ConfigError(
                f"network=nature_cnn needs images of at least {_SMALLEST_FOR_8X8} pixels a side, "
                f"and these are {shape[0]}x{shape[1]}.\nTry network=small_cnn."
            )
        return _plain(channels, [(32, 8, 4), (64, 4, 2), (64, 3, 1)]), 512
    if side >= _SMALLEST_FOR_8X8:
        return _plain(channels, [(16, 8, 4), (32, 4, 2), (32, 3, 2)]), 256
    if side > LARGEST_GRID:
        return _plain(channels, [(16, 4, 2), (32, 3, 2)]), 256
    return _plain(channels, [(16, min(3, side), 1)]), 128


def _plain(channels: int, layers: list[tuple[int, int, int]]) -> nn.Sequential:
    stack = nn.Sequential()
    for filters, kernel, stride in layers:
        stack.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU(inplace=True)])
        channels = filters
    return stack


class PooledFilters(nn.Conv2d):
    """A convolution with global max pooling, which returns each filter's strongest response anywhere in the image.

    A filter that detects an enemy two cells to the player's left does so wherever the player is. A dense layer on a
    feature map has to learn the same thing anew for each place.
    """

    def __init__(self, channels: int, filters: int, kernel: int, stride: int) -> None:
        super().__init__(channels, filters, kernel, stride, padding=kernel // 2)

    def forward(self, x: Tensor) -> Tensor:  # [N, C, H, W] -> [N, F]
        responses = super().forward(x).permute(0, 2, 3, 1).flatten(1, 2)  # [N, H' W', F]
        return _POOLED_GAIN * responses.max(1).values.relu()


class Keypoints(nn.Conv2d):
    """A convolution that returns where in the image each filter responds: the centroid of its responses.

    A dense layer can subtract two such positions, such as a ball's and a paddle's. On a feature map, it has to learn
    the same distance anew for each pair of places. These are the feature points of Levine et al. (2016,
    arXiv:1504.00702), but a place's weight is the fourth power of its response, and not the exponential. So the many
    empty places of an image weigh nothing.
    """

    rows: Tensor
    columns: Tensor

    def __init__(self, shape: tuple[int, ...], filters: int, kernel: int, stride: int) -> None:  # [H, W, C]
        super().__init__(shape[2], filters, kernel, stride, padding=kernel // 2)
        for name, side in zip(("rows", "columns"), shape[:2], strict=True):
            count = (side + 2 * (kernel // 2) - kernel) // stride + 1
            self.register_buffer(name, torch.linspace(-_KEYPOINT_RANGE, _KEYPOINT_RANGE, count)[:, None], False)

    def forward(self, x: Tensor) -> Tensor:  # [N, C, H, W] -> [N, 2 F], the filters' rows and then their columns
        responses = super().forward(x).permute(0, 2, 3, 1).relu().float()  # [N, H', W', F]
        squares = responses * responses
        weights = squares * squares
        by_row, by_column = weights.sum(2), weights.sum(1)  # [N, H', F], [N, W', F]
        total = by_row.sum(1) + _FAINTEST_KEYPOINT
        return torch.cat([(by_row * self.rows).sum(1) / total, (by_column * self.columns).sum(1) / total], 1)


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:  # [N, C, H, W]
        return x + self.second(self.first(x.relu()).relu())


def _impala(channels: int) -> nn.Sequential:
    stack = nn.Sequential()
    for filters in (16, 32, 32):
        stack.extend([nn.Conv2d(channels, filters, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)])
        stack.extend([_Residual(filters), _Residual(filters)])
        channels = filters
    return stack.append(nn.ReLU())
