"""A user's own network, in the place of the built-in encoder."""

import torch
from torch import Tensor, nn

from rlpipe.networks.encoder import Encoder
from rlpipe.networks.layers import evaluating
from rlpipe.networks.scaling import put_scaler_before, scalers_in
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.errors import ConfigError, describe
from rlpipe.spec.opt_in import OptIn
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.targets import import_subclass

_TRIAL_BATCH = 3


class Network(OptIn, nn.Module):
    """Turns observations into features, on which each algorithm puts its own heads.

    It is built as `(spec, **network.kwargs)`, and an algorithm may build it more than once.

    Attributes:
        size: The number of features. A subclass must set it.
        traceable: True if `forward` decides nothing in Python, so that it may be recorded. No subclass inherits it.
    """

    size: int

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        """The features `[N, size]`, as float32.

        Args:
            obs: `[N, *part.shape]` for each of `spec.parts`, by its name. A plain space is named `obs`.
                Numbers arrive standardised. Discrete leaves, the action mask and images of bytes arrive as they are.
        """
        raise NotImplementedError


def make_network(spec: EnvSpec, config: NetworkConfig) -> Network | Encoder:
    """The encoder that the config names, built in or the user's own. It has a `size`, as a `Network` has.

    Args:
        spec: An algorithm's `self.spec`.
        config: An algorithm's `self.network`.
    """
    if config.target is None:
        return Encoder(spec, config)
    kind, name = import_subclass("network._target_", config.target, Network, "Network"), config.target
    obs = {part.name: torch.from_numpy(part.blank(_TRIAL_BATCH)) for part in spec.parts}
    try:
        network = kind(spec, **config.kwargs)
        put_scaler_before(network, spec, config)
        with torch.no_grad(), evaluating(network):
            features = network(obs)
    except Exception as error:
        given = ", ".join(f"{name} {list(x.shape)} of {x.dtype}" for name, x in obs.items())
        raise ConfigError(
            f"the network {name} raised {describe(error)}.\nIt is built as (spec, **network.kwargs), and given {given}."
        ) from error
    size = getattr(network, "size", None)
    found = f"{features.dtype} {list(features.shape)}" if isinstance(features, Tensor) else type(features).__name__
    if found != (expected := f"{torch.float32} [{_TRIAL_BATCH}, {size}]"):
        raise ConfigError(
            f"the network {name} returned {found} for {_TRIAL_BATCH} observations, and its `size` is {size}.\n"
            f"Expected {expected if size else 'float32 [batch, size], with self.size set'}."
        )
    return network


def mark_frozen_scalers(module: nn.Module) -> None:
    """A network whose first layer does not train must keep getting the inputs that it was trained on."""
    for network in module.modules():
        first = next(network.parameters(), None) if isinstance(network, Network | Encoder) else None
        for scaler in scalers_in(network) if first is not None and not first.requires_grad else []:
            scaler.is_frozen = True
