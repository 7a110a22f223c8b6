"""Builds the network of an actor or a critic: the built-in encoder, or a user's own in its place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.networks.encoder import MLP_HIDDEN, Encoder
from rlpipe.networks.layers import Dense, evaluating
from rlpipe.networks.scaling import put_scaler_before, scalers_in
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.errors import ConfigError, describe, suggest
from rlpipe.spec.opt_in import OptIn
from rlpipe.spec.spaces import STATE, EnvSpec, ObsPart
from rlpipe.spec.targets import import_subclass

_TRIAL_BATCH = 3


class Network(OptIn, nn.Module):
    """Turns observations into features, on which each algorithm puts its own heads.

    It is built as `(spec, **network.kwargs)`, and an algorithm may build it more than once. An actor's `spec`
    and observations lack the keys of `network.critic_only`.

    Attributes:
        size: The number of features. A subclass must set it.
        traceable: Set it to True if `forward` always calls the same operators, whatever values its tensors hold, so
            that it may be recorded and replayed. Subclasses do not inherit it.
    """

    size: int

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        """The features `[N, size]`, as float32.

        Args:
            obs: `[N, *part.shape]` for each of `spec.parts`, by its name. A plain space is named `obs`.
                Numbers arrive standardised. Discrete leaves, the action mask and images of bytes arrive as they are.
        """
        raise NotImplementedError


class _WithGlobalState(Network):
    """A critic's network in a game, which combines the features of the user's network with the global state.

    The user's network was written for one agent's observations, so it does not get the state itself.
    """

    traceable = True

    def __init__(self, own: Network, state: EnvSpec, config: NetworkConfig) -> None:
        super().__init__()
        # `dense` is registered first, because `mark_frozen_scalers` looks at a network's first parameter. Otherwise a
        # frozen first layer in the user's network would freeze the state's scaler too.
        only_flattens = {"encoder": "mlp", "hidden": []}
        state_encoder = Encoder(state, config.model_copy(update=only_flattens))
        self.dense = Dense([own.size + state_encoder.size, *MLP_HIDDEN], config.layer_norm)
        self.own, self.state, self.size = own, state_encoder, MLP_HIDDEN[-1]

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        return self.dense.forward(torch.cat([self.own.forward(obs), self.state.forward(obs)], -1))


def make_network(spec: EnvSpec, config: NetworkConfig, *, critic: bool = False) -> Network | Encoder:
    """Build the encoder that the config names, built in or the user's own. Like a `Network`, it has a `size`.

    Args:
        spec: An algorithm's `self.spec`.
        config: An algorithm's `self.network`.
        critic: True if no action will depend on the network's features. Only such a network reads the parts that are
            `critic_only`. Any other network may be given those parts too, and ignores them.
    """
    seen = spec if critic else spec.for_actor()
    if config.target is None:
        has_only_critic_images = _has_images(spec) and not _has_images(seen)
        return Encoder(seen, config.model_copy(update={"encoder": "mlp"}) if has_only_critic_images else config)
    own = _only(spec, [part for part in seen.parts if part.name != STATE])
    network = _own_network(config.target, own, config)
    if hidden := {part.name for part in spec.parts if part not in own.parts}:
        network.forward = functools.partial(_without, hidden, network.forward)  # type: ignore[method-assign]
    state = [part for part in seen.parts if part.name == STATE]
    return _WithGlobalState(network, _only(spec, state), config) if state else network


def _has_images(spec: EnvSpec) -> bool:
    return any(part.kind == "image" for part in spec.parts)


def _only(spec: EnvSpec, parts: list[ObsPart]) -> EnvSpec:
    return spec.model_copy(update={"parts": tuple(parts)})


def _without(hidden: set[str], forward: Callable[[dict[str, Tensor]], Tensor], obs: dict[str, Tensor]) -> Tensor:
    return forward({name: x for name, x in obs.items() if name not in hidden})


def _own_network(name: str, spec: EnvSpec, config: NetworkConfig) -> Network:
    kind = import_subclass("network._target_", name, Network, "Network")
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
    """Freeze the scalers of each network whose first layer is frozen, since that layer cannot adapt to new scales."""
    for network in module.modules():
        first = next(network.parameters(), None) if isinstance(network, Network | Encoder) else None
        for scaler in scalers_in(network) if first is not None and not first.requires_grad else []:
            scaler.is_frozen = True


def freeze(module: nn.Module, names: Sequence[str]) -> None:
    """Stop the named parts of the module from training, and keep their scalers and BatchNorm statistics fixed."""
    parts: dict[str, Any] = dict(module.named_modules()) | dict(module.named_parameters(recurse=False))
    for name in names:
        if not name or name not in parts:
            cure = suggest(name, [each for each in parts if each and "." not in each])
            raise ConfigError(f"network.freeze names {name}, which is no part of the module.\n{cure}")
        if isinstance(part := parts[name].requires_grad_(False), nn.Module):
            for scaler in scalers_in(part.eval()):
                scaler.is_frozen = True
    if names and not any(parameter.requires_grad for parameter in module.parameters()):
        raise ConfigError("network.freeze leaves nothing to train.\nName fewer parts.")
