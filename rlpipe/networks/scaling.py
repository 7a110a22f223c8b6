"""Standardises observations before they enter a network. `learning/readings.py` fits the scalers during a run."""

import functools
import math

import torch
from torch import Tensor, nn

from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import EnvSpec, ObsPart

CLIP = 10.0
WIDEST = 8.0  # an entry's range is at most this wide after scaling, so that a rare value is not blown up


class Standardised(nn.Module):
    """Applies a shift and a scale to each entry of a vector, or to each channel of an image, and clips the result.

    The shift and the scale are buffers, so they reach every runner, checkpoint and export with the weights. `seen`
    holds the statistics that they are computed from. The scalers of a frozen network are never fitted.
    """

    is_frozen = False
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

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:  # [N, *shape]
        x = (x - self.shift).mul_(self.scale).clamp_(-CLIP, CLIP)
        return x.float() if x.dtype == torch.float64 else x  # autocast narrows it to `dtype` where needed


class Calibrated(nn.Module):
    """A layer that takes some constants from the first observations of a run, and then keeps them."""

    def calibrate(self, obs: dict[str, Tensor], group: Group, is_blank: bool) -> bool:  # name -> [N, ...]
        """Called on all learners before each update, until it returns True.

        `is_blank` is true in the first call, unless the weights come from an earlier training.
        """
        raise NotImplementedError


def scalers_in(module: nn.Module) -> list[Standardised]:
    return [layer for layer in module.modules() if isinstance(layer, Standardised)]


def is_scaled(part: ObsPart, config: NetworkConfig) -> bool:
    return part.name in config.normalize if isinstance(config.normalize, list) else config.normalize


def passed_on_scaled(spec: EnvSpec) -> list[ObsPart]:
    """The parts that are standardised for a user's network, unless `network.normalize` leaves them out."""
    numbers = [part for part in spec.parts if part.kind != "discrete" and part.name not in spec.mask_names]
    return [part for part in numbers if (part.kind, part.dtype) != ("image", "uint8")]


def put_scaler_before(network: nn.Module, spec: EnvSpec, config: NetworkConfig) -> None:
    """Make `network.forward` take raw observations, and pass them on standardised.

    Discrete leaves, the action mask and images of bytes are passed on as they are. Their scale is known, and code
    that reads them relies on their type.
    """
    if parts := [part for part in passed_on_scaled(spec) if is_scaled(part, config)]:
        network.add_module("obs_scalers", nn.ModuleList(map(Standardised, parts)))
        # We replace `forward` itself, because a direct call of `forward` would skip a hook.
        network.forward = functools.partial(_scaled_forward, network)


def _scaled_forward(network: nn.Module, obs: dict[str, Tensor]) -> Tensor:
    obs = dict(obs)
    for scaler in scalers_in(network.get_submodule("obs_scalers")):
        raw = obs[scaler.part.name]
        scaled = scaler.forward(raw)
        # If a frozen network has no statistics, it was trained elsewhere on raw values, so it gets those.
        obs[scaler.part.name] = torch.where(scaler.seen[0] > 0, scaled, raw.float()) if scaler.is_frozen else scaled
    return type(network).forward(network, obs)
