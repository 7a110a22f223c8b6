"""Chooses the default network for small images whose cells are objects: a game's board, or a grid world."""

from typing import Any

from rlpipe.config.compose import Choices
from rlpipe.networks.convolutions import LARGEST_GRID
from rlpipe.spec.config import IMAGE_KEYS, Experiment
from rlpipe.spec.spaces import EnvSpec, ObsPart

_SHAPING = *IMAGE_KEYS, "_target_"
_BOARD_KERNEL = 4
_FOR_GRIDS = {"conv_filters": [[8, 3, 1]], "pooled_filters": [32, 5, 1], "hidden": [128, 128]}
_SMALLEST_GRID = 6  # cells a side; a pooled filter would see nearly all of a smaller grid at once


def fit_network(network: dict[str, Any], config: Experiment, specs: dict[str, EnvSpec], choices: Choices) -> None:
    """Fill in the layers in `network`, unless the user has chosen them."""
    images = [part for spec in specs.values() for part in spec.parts if part.kind == "image"]
    sides = [side for part in images for side in part.shape[:2]]
    if network["encoder"] != "auto" or any(map(network.get, _SHAPING)) or max(sides, default=0) > LARGEST_GRID:
        return
    # A run that resumes has no defaults left to choose, and one with init_from has the earlier run's layers.
    is_new = all(map(choices.is_default, ("network.conv_filters", "network.pooled_filters"))) and not config.init_from
    layers: dict[str, Any] = {}
    if config.env.is_game:  # `small_cnn` has too few filters for a board: it reduces a 3x3 one to 16 numbers
        layers = {"encoder": "mlp", "hidden": [256, 256]}
        if min(sides, default=0) > _BOARD_KERNEL:
            layers = {"conv_filters": [[128, _BOARD_KERNEL, 1]], "hidden": [64]}
    elif is_new and min(sides, default=0) >= _SMALLEST_GRID and all(map(_is_binary, images)):
        layers = _FOR_GRIDS
    network |= {key: value for key, value in layers.items() if key != "hidden" or network["hidden"] is None}


def _is_binary(image: ObsPart) -> bool:
    """Whether each channel only says where objects of one kind are."""
    return image.dtype in ("bool", "uint8") and (image.shift, image.scale) == ((0.0,), (1.0,))
