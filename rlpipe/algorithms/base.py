"""What the plumbing asks of an algorithm."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from torch import Tensor, nn

from rlpipe.core.config import Count, Experiment, Fraction, NetworkConfig, Positive, ReplayConfig, Section, parse
from rlpipe.core.errors import ConfigError
from rlpipe.core.fragment import Arrays
from rlpipe.core.group import Group
from rlpipe.core.spec import EnvSpec
from rlpipe.core.targets import as_target, import_subclass
from rlpipe.ops.adam import Adam
from rlpipe.replay.feed import Feed


class Settings(Section):
    lr: Positive
    gamma: Fraction
    batch_size: Count
    max_grad_norm: Positive | None = None
    average_over_updates: Count | None = None


@dataclass(frozen=True)
class Inputs:
    """What a policy knows at one step of B environments. All but `obs` are blank at an episode's start."""

    obs: dict[str, Tensor]  # [B, ...]
    prev_action: Tensor  # [B] or [B, D], the one executed; -1 or zeros when blank
    prev_reward: Tensor  # [B], as `learning_reward` gives it
    state: Tensor  # [B, state_size], from before `obs` was seen


A = TypeVar("A", Tensor, np.ndarray)


@dataclass(frozen=True)
class Decision(Generic[A]):
    """`decide` makes it of tensors, and `explore` gets it as NumPy arrays."""

    action: A  # greedy: [B] numbers from 0, or [B, D] floats, from -1 to 1 where the space has bounds
    value: A  # [B], in units of reward
    state: Tensor  # [B, state_size], after `obs` was seen
    extras: dict[str, A] = field(default_factory=dict)  # [B, ...], for `explore`


@dataclass(frozen=True)
class Loss:
    total: Tensor  # []
    priorities: Tensor | None = None  # [B]; None leaves them as they are
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)  # logged under learners/
    count: Tensor | None = None  # what `total` is a mean over, if not the B items: it weighs this learner's gradient


class Optimizer(Protocol):
    """Any of torch's will do."""

    def step(self) -> Any: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class Postprocessor(Protocol):
    """Adds to one runner's rows what the learner's feed needs."""

    whole_stacks: bool  # send every frame of a stack, not the newest alone
    needs_state: bool  # `rows` has the recurrent state from before each row

    def postprocess(self, module: Any, rows: Arrays, next_value: Callable[[], np.ndarray]) -> dict[str, Any]:
        """Fields of the fragment that holds `rows` [T, B]. `next_value` [B] is of the observation after them."""


S = TypeVar("S", bound=Settings)
M = TypeVar("M", bound=nn.Module)


class BaseAlgorithm(ABC, Generic[S, M]):
    """All that playing takes. It holds no weights and no progress: every worker builds its own from the config."""

    settings_type: ClassVar[type[Settings]] = Settings
    workers: ClassVar[str | None] = None  # the dotted name of `Workers` that train it, in place of rlpipe's
    state_size = 0  # floats of recurrent state for each environment

    def __init__(self, settings: S, spec: EnvSpec, network: NetworkConfig) -> None:
        self.settings = settings
        self.spec = spec
        self.network = network

    @abstractmethod
    def make_module(self) -> M: ...

    @abstractmethod
    def decide(self, module: M, inputs: Inputs) -> Decision[Tensor]:
        """In torch alone, so that it can be exported."""

    def greedy(self, module: M, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        decision = self.decide(module, inputs)
        return decision.action, decision.value, decision.state

    def learning_reward(self, reward: np.ndarray) -> np.ndarray:
        """The reward to learn from. Reported returns always use the environment's own."""
        return reward

    def check(self, config: Experiment) -> None:
        """Raise ConfigError if the run's other settings cannot work with this algorithm."""

    def replay_bytes_per_step(self, replay: ReplayConfig) -> int:
        return 0


class Algorithm(BaseAlgorithm[S, M]):
    """One that rlpipe's own runners and learners train. Subclass `OffPolicy` or `OnPolicy`."""

    has_target: ClassVar[bool]  # without one, `target` is the module itself
    slices_batches: ClassVar[bool] = True  # the loss and its metrics are plain means over the batch's first axis

    @abstractmethod
    def make_postprocessor(self) -> Postprocessor: ...

    @abstractmethod
    def make_feed(self, config: Experiment, group: Group, seed: int) -> Feed: ...

    @abstractmethod
    def explore(
        self, decision: Decision[np.ndarray], rank: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Arrays]:
        """The actions to execute, and notes [B, ...] that join the runner's rows.

        `rank` [B] places each environment among all those of the run, from 0 to 1.
        """

    @abstractmethod
    def loss(self, module: M, target: M, batch: Any, weights: Tensor) -> Loss:
        """The loss on a batch whose items have the importance `weights` [B]."""

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        return Adam(parameters, lr=self.settings.lr, eps=1e-5)

    def calibrate(self, module: M, batch: Any, group: Group) -> bool:
        """Set the module's buffers from data, alike on all learners. Called before each update until it is true."""
        return True

    def begin_round(self, module: M, batch: Any, group: Group) -> None:
        """The same for an on-policy round: called with all its steps, before its first update."""

    def update_target(self, module: M, target: M, updates: int) -> None:
        """Called after every update."""

    def epsilons(self, rank: np.ndarray) -> np.ndarray | None:  # [B] -> [B]
        """Each environment's chance of a random action, if that is how the algorithm explores."""
        return None


def make_algorithm(config: Mapping[str, Any], spec: EnvSpec, network: NetworkConfig) -> BaseAlgorithm:
    kind, settings = parse_algorithm(config)
    return kind(settings, spec, network)


def parse_algorithm(config: Mapping[str, Any]) -> tuple[type[BaseAlgorithm], Settings]:
    """The class that `_target_` names, and the other keys as its settings."""
    values = dict(config)
    target = as_target(values.pop("_target_", None))
    kind = import_subclass("algorithm._target_", target, BaseAlgorithm, "OffPolicy or rlpipe.OnPolicy")
    if inspect.isabstract(kind):
        raise ConfigError(f"algorithm._target_={target} lacks {', '.join(sorted(kind.__abstractmethods__))}.")
    return kind, parse(kind.settings_type, values, "algorithm")
