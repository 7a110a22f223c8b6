"""The built-in encoder, which turns an observation of any structure into one feature vector."""

import contextlib
import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlpipe.compat.kernels import cpu_has_bfloat16
from rlpipe.networks.convolutions import Keypoints, PooledFilters, convolutions
from rlpipe.networks.layers import Dense
from rlpipe.networks.scaling import CLIP, WIDEST, Calibrated, Standardised, is_scaled
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import EnvSpec, ObsPart

MLP_HIDDEN = [128, 128]
# Few pixels differ from the background, so the differences are amplified by this factor.
_FOREGROUND_GAIN = 4


class _Numbers(nn.Module):
    """Centres and scales one part of an observation by its declared bounds.

    Images arrive as bytes, and are converted to floats only once they are on the network's device.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, part: ObsPart) -> None:
        super().__init__()
        self.size = math.prod(part.shape)
        self.as_is = not any(part.shift) and set(part.scale) == {1.0}
        self.centred = not any(part.shift)
        self._may_be_infinite = part.may_be_infinite
        wide = torch.float64 if part.dtype == "float64" else None
        self.register_buffer("shift", torch.tensor(part.shift, dtype=wide).squeeze(0))
        self.register_buffer("scale", torch.tensor(part.scale, dtype=wide).squeeze(0))

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # [N, *shape]
        # Infinite values become +CLIP or -CLIP, as they do in `Standardised`.
        if self._may_be_infinite:
            x = x.nan_to_num(math.nan, CLIP, -CLIP)
        if self.as_is:
            return x.to(dtype)
        if x.dtype == torch.float64:
            return ((x - self.shift) * self.scale).to(dtype)
        if x.is_floating_point():
            return (x if self.centred else x - self.shift) * self.scale  # autocast casts it to `dtype` if needed
        return x.to(dtype).sub_(self.shift).mul_(self.scale)


class _OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, part: ObsPart, normalize: bool) -> None:
        super().__init__()
        self.size = sum(part.sizes)
        # With `normalize`, the active entry is scaled up, much as standardising would scale it. A discrete input with
        # many possible values then carries as much weight as any other input.
        self.hot = min(math.sqrt(self.size / len(part.sizes)), WIDEST) if normalize else 1.0
        # This buffer makes the state dict differ from that of a network that was trained without the gain, so that such
        # a network's weights are not mistaken for compatible ones.
        if normalize:
            self.register_buffer("gain", torch.tensor(self.hot))
        sizes = torch.tensor(part.sizes)
        self.register_buffer("offsets", sizes.cumsum(0) - sizes - torch.tensor([int(s) for s in part.shift]))

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # [N, K] -> [N, sum(sizes)]
        blank = torch.zeros(x.shape[0], self.size, dtype=dtype, device=x.device)
        return blank.scatter_(1, x + self.offsets, self.hot)


class _Image(nn.Module):
    background: Tensor | None

    def __init__(self, part: ObsPart, config: NetworkConfig) -> None:
        super().__init__()
        normalize = is_scaled(part, config)
        self.numbers = Standardised(part) if normalize and not config.subtract_background else _Numbers(part)
        self.halve = config.halve_images
        height, width, channels = part.shape
        shape = (max(1, height // 2), max(1, width // 2), channels) if self.halve else part.shape
        self.sides = shape[:2]
        self.stack, self.usual_width = convolutions(config, shape)
        self.pooled = PooledFilters(channels, *config.pooled_filters) if config.pooled_filters else None
        self.keypoints = Keypoints(shape, *config.keypoints) if config.keypoints else None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.register_buffer("background", torch.zeros(shape) if config.subtract_background else None)
        if config.subtract_background:
            for layer in self.modules():
                if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                    nn.init.zeros_(layer.bias)  # so that the background alone gives features of zero
        with torch.no_grad():
            self.size = self(torch.zeros(1, *part.shape), torch.float32).numel()

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # [N, H, W, C] -> [N, size]
        x = self._resized(x)
        if self.background is None:
            x = self.numbers(x, dtype)
        else:
            x = x.to(torch.float32 if x.is_cpu else dtype, copy=True)
            x = x.sub_(self.background).mul_(_FOREGROUND_GAIN * self.numbers.scale)
        # The permutations only relabel axes: memory stays channels-last, the fast layout on CPU and GPU.
        x = x.permute(0, 3, 1, 2)
        # The CPU kernel that skips background pixels needs float32, so autocast is turned off for the layers that read
        # the image directly.
        stays_wide = self.background is not None and x.dtype != dtype
        with torch.autocast("cpu", enabled=False) if stays_wide else contextlib.nullcontext():
            summaries = [filters(x) for filters in (self.pooled, self.keypoints) if filters is not None]
            maps = self.stack[:2](x) if stays_wide else self.stack(x)
        if stays_wide:
            maps = self.stack[2:](maps)
        features = maps.permute(0, 2, 3, 1).flatten(1)
        return torch.cat([features, *summaries], 1) if summaries else features

    def calibrate(self, x: Tensor, group: Group) -> None:  # [N, H, W, C]
        if self.background is not None:
            self.background.copy_(self._resized(x).median(0).values / group.size)
            group.all_reduce(self.background)

    def _resized(self, x: Tensor) -> Tensor:  # [N, H, W, C]
        x = x.contiguous()
        if not self.halve:
            return x
        x = x.permute(0, 3, 1, 2)
        if x.is_cpu or x.dtype != torch.uint8:
            return F.interpolate(x if x.is_cpu else x.float(), self.sides, mode="bilinear").permute(0, 2, 3, 1)
        # torch can resize uint8 images only on a CPU, where it resizes the width and then the height, and rounds after
        # each pass. We do the same in floats here, so that a GPU gives nearly the same pixels.
        for sides in ((x.shape[2], self.sides[1]), self.sides):
            x = F.interpolate(x.float(), sides, mode="bilinear").add_(0.5).floor_()
        return x.byte().permute(0, 2, 3, 1)


class Encoder(Calibrated):
    """Convolves each image, one-hot encodes each discrete part, and runs all parts through dense layers."""

    def __init__(self, spec: EnvSpec, config: NetworkConfig) -> None:
        super().__init__()
        self.precision = config.precision
        branches = [_branch(part, config) for part in spec.parts]
        widths = [branch.usual_width for branch in branches if isinstance(branch, _Image)]
        if config.encoder.endswith("_cnn") and not widths:
            raise ConfigError(
                f"network={config.encoder} needs images, and the observations have none.\nTry network=mlp."
            )
        usual = [max(widths)] if widths else MLP_HIDDEN
        sizes = [sum(branch.size for branch in branches), *(usual if config.hidden is None else config.hidden)]
        self.branches = nn.ModuleList(branches)
        self._named = list(zip((part.name for part in spec.parts), branches, strict=True))
        self.dense = Dense(sizes, config.layer_norm)
        self.size = sizes[-1]

    def forward(self, obs: dict[str, Tensor]) -> Tensor:  # name -> [N, *shape] -> [N, size], float32
        if self.precision != "float32":
            device = next(iter(obs.values())).device.type
            if self.precision == "bfloat16" or _has_fast_bfloat16(device):
                with torch.autocast(device, torch.bfloat16):
                    return self._features(obs, torch.bfloat16).float()
        return self._features(obs, torch.float32)

    def calibrate(self, obs: dict[str, Tensor], group: Group, is_blank: bool) -> bool:
        """Take each image's background from a batch of observations, if the config asks for that."""
        for name, branch in self._named:
            if is_blank and isinstance(branch, _Image):
                branch.calibrate(obs[name], group)
        return True

    def _features(self, obs: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
        parts = [branch.forward(obs[name], dtype).flatten(1) for name, branch in self._named]
        return self.dense.forward(parts[0] if len(parts) == 1 else torch.cat(parts, 1))


def _branch(part: ObsPart, config: NetworkConfig) -> _Numbers | Standardised | _OneHot | _Image:
    if part.kind == "discrete":
        return _OneHot(part, is_scaled(part, config))
    if part.kind == "image" and config.encoder != "mlp":
        return _Image(part, config)
    return Standardised(part) if is_scaled(part, config) else _Numbers(part)


@functools.cache
def _has_fast_bfloat16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_bfloat16()
