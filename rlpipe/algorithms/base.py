"""What the plumbing asks of an algorithm."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from torch import Tensor, nn

from rlpipe.core.config import Count, Fraction, NetworkConfig, Positive, Section, parse
from rlpipe.core.errors import ConfigError, describe
from rlpipe.core.fragment import Arrays
from rlpipe.core.spec import EnvSpec
from rlpipe.replay.views import View


class Settings(Section):
    lr: Positive
    gamma: Fraction
    batch_size: Count
    max_grad_norm: Positive | None
    average_over_updates: Count | None


@dataclass(frozen=True)
class Inputs:
    """What a policy knows at one step of B environments. All but `obs` are blank at an episode's start."""

    obs: dict[str, Tensor]  # [B, ...]
    prev_action: Tensor  # [B], the one executed; -1 when blank
    prev_reward: Tensor  # [B], as `learning_reward` gives it
    state: Tensor  # [B, state_size], from before `obs` was seen


@dataclass(frozen=True)
class Decision:
    action: np.ndarray  # [B], greedy
    value: np.ndarray  # [B], in units of reward
    state: Tensor  # [B, state_size], after `obs` was seen
    extras: Arrays = field(default_factory=dict)  # [B, ...], for `explore`


@dataclass(frozen=True)
class Loss:
    total: Tensor  # []
    priorities: Tensor  # [B]
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)  # logged under learners/


class Optimizer(Protocol):
    """Any of torch's will do."""

    def step(self) -> Any: ...

    def state_dict(self) -> dict[str, Any]: ...


S = TypeVar("S", bound=Settings)
M = TypeVar("M", bound=nn.Module)


class Algorithm(ABC, Generic[S, M]):
    """Holds no weights and no progress: every worker builds its own from the config."""

    settings_type: ClassVar[type[Settings]]
    state_size = 0  # floats of recurrent state for each environment

    def __init__(self, settings: S, spec: EnvSpec, network: NetworkConfig) -> None:
        self.settings = settings
        self.spec = spec
        self.network = network

    @abstractmethod
    def make_module(self) -> M: ...

    @abstractmethod
    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer: ...

    @abstractmethod
    def view(self) -> View:
        """How `loss` wants its batches."""

    @abstractmethod
    def decide(self, module: M, inputs: Inputs) -> Decision: ...

    @abstractmethod
    def explore(self, decision: Decision, rank: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, Arrays]:
        """The actions to execute [B], and notes [B] for `first_priorities`.

        `rank` [B] places each environment among all those of the run, from 0 to 1.
        """

    @abstractmethod
    def first_priorities(self, module: M, rows: Mapping[str, Tensor]) -> Tensor:
        """The priority [T, B] of the item that starts at each row, or NO_ITEM.

        `rows` [T + Window.after, B] has reward, terminated, final, episode_step and the notes of `explore`.
        """

    @abstractmethod
    def loss(self, module: M, target: M, batch: Any, weights: Tensor) -> Loss:
        """The loss on a batch of `view`, whose items have the importance `weights` [B]."""

    @abstractmethod
    def update_target(self, module: M, target: M, updates: int) -> None:
        """Called after every update."""

    def batch_steps(self) -> int:
        """The most env steps that one batch trains on."""
        return self.settings.batch_size

    def state_bytes_per_step(self) -> int:
        """What stored states add to the replay."""
        return 0

    def learning_reward(self, reward: np.ndarray) -> np.ndarray:
        """The reward to learn from. Reported returns always use the environment's own."""
        return reward

    def state_lag(self) -> int | None:
        """How many rows before its start an item's stored state is from. None stores no state."""
        return None


def make_algorithm(config: Mapping[str, Any], spec: EnvSpec, network: NetworkConfig) -> Algorithm:
    kind, settings = parse_algorithm(config)
    return kind(settings, spec, network)


def parse_algorithm(config: Mapping[str, Any]) -> tuple[type[Algorithm], Settings]:
    """The class that `_target_` names, and the other keys as its settings."""
    values = dict(config)
    target = str(values.pop("_target_", None))
    module, _, name = target.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise ConfigError(
            f"algorithm._target_={target} does not import: {describe(error)}.\nWrite it as module.Class."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise ConfigError(f"algorithm._target_={target} is not a subclass of rlpipe's Algorithm.")
    return kind, parse(kind.settings_type, values, "algorithm")
