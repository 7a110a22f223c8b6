"""The base classes of algorithms, and the types through which runners and learners call them."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from rlpipe.algorithms.clock import Clock
from rlpipe.ops.adam import Adam
from rlpipe.spec.config import Experiment, NetworkConfig, ReplayConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.fragment import Arrays, Column
from rlpipe.spec.group import Group
from rlpipe.spec.opt_in import OptIn
from rlpipe.spec.section import Count, Fraction, Positive, ScheduledSection, parse
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.targets import as_target, import_subclass
from rlpipe.spec.trees import node


class Settings(ScheduledSection):
    """The settings that every algorithm has.

    Attributes:
        lr: The learning rate of all of the algorithm's optimisers.
        gamma: The discount for each step. Rewards count for about 1 / (1 - gamma) steps ahead.
        batch_size: The steps that one update trains on, over all learners.
        max_grad_norm: A gradient with a larger norm is scaled down to this norm. `null` turns the clipping off.
        average_over_updates: The policy that is evaluated and saved is a running average of the weights over about this
            many updates. Runners act on the raw weights. `null` turns the average off.
    """

    lr: Positive
    gamma: Fraction
    batch_size: Count
    max_grad_norm: Positive | None = None
    average_over_updates: Count | None = None


@dataclass(frozen=True)
class Inputs:
    """A policy's inputs at one step of B environments.

    At an episode's start, the previous action, the previous reward and the state are blank.

    Attributes:
        obs: `[B, ...]` for each part of the observation.
        prev_action: `[B]` or `[B, D]`, the action that was executed at the previous step; -1 or zeros when blank.
        prev_reward: `[B]`, as `learning_reward` gives it.
        state: `[B, state_size]`, the recurrent state from before `obs` was seen.
        action_mask: `[B, options]`, true where allowed, or None.
    """

    obs: dict[str, Tensor]
    prev_action: Tensor
    prev_reward: Tensor
    state: Tensor
    action_mask: Tensor | None = None


A = TypeVar("A", Tensor, np.ndarray)


@dataclass(frozen=True)
class Decision(Generic[A]):
    """A policy's outputs at one step. `decide` returns them as tensors, and `explore` gets them as NumPy arrays.

    Attributes:
        action: The greedy action. Discrete actions are indices from 0, `[B]`, or `[B, K]` if they are factored.
            Continuous actions are floats `[B, D]`, from -1 to 1 where the space has bounds.
        value: `[B]`, the value estimate, in the same units as the rewards.
        state: `[B, state_size]`, the recurrent state after the observation was seen.
        extras: Further outputs for `explore`, `[B, ...]` each. Q-learning gives the action values as `q`.
        streams: In `explore`, the index `[B]` of the runner's stream that each row belongs to. It is needed in a game,
            where only some agents have a turn. None if row i is stream i, as with a single agent.
    """

    action: A
    value: A
    state: Tensor
    extras: dict[str, A] = field(default_factory=dict)
    streams: np.ndarray | None = None


@node
@dataclass(frozen=True)
class Loss:
    """What `loss` returns.

    Attributes:
        total: The scalar that all optimisers minimise.
        priorities: `[B]`, the items' new priorities. None leaves them as they are.
        metrics: Scalars, logged under `learners/`.
        count: The number of terms that `total` is a mean of, if that is not B. With several learners, each one's
            gradient is weighted by its count.
    """

    total: Tensor
    priorities: Tensor | None = None
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)
    count: Tensor | None = None


class Optimizer(Protocol):
    """The methods that rlpipe needs from an optimiser. Any of torch's optimisers has them."""

    def step(self) -> Any: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class Postprocessor(Protocol):
    """Computes what the learner's feed needs from one runner's rows, such as initial priorities or advantages."""

    whole_stacks: bool  # true if the runner sends every frame of a stack, and not only the newest
    needs_state: bool  # true if `rows` must include the recurrent state from before each row

    def postprocess(self, module: Any, rows: Arrays, next_value: Callable[[], np.ndarray]) -> dict[str, Any]:
        """Return fields for the fragment of `rows` [T, B]. `next_value()` [B] values the observation after them."""


S = TypeVar("S", bound=Settings)
M = TypeVar("M", bound=nn.Module)


class BaseAlgorithm(OptIn, ABC, Generic[S, M]):
    """The part of an algorithm that acting needs. It holds no weights, and every worker builds its own instance.

    Attributes:
        settings_type: The pydantic class that checks the keys under `algorithm`. Derive yours from the parent class's
            `settings_type`.
        settings: The instance of `settings_type`. A setting with a schedule always holds its current value, so read it
            each time that you use it.
        spec: The environment's spaces.
        network: The `network` config, for `make_network`.
        run_clock: The run's `env_steps` and `updates`.
        state_size: The number of floats in each environment's recurrent state.
        factored_actions: True if the algorithm handles several discrete choices as actions `[B, K]`. Otherwise each
            combination of choices becomes one discrete action. It is the default of `env.factored_actions`.
        reads_reward: True if `decide` reads `inputs.prev_reward`. A loaded policy must then be given the reward at each
            step.
        has_value: False if the value that `decide` returns is meaningless. A loaded or exported policy then gives no
            value.
        has_critic: True if the `critic_only` parts of `spec` affect only the algorithm's value estimates, and never its
            actions. Otherwise `network.critic_only` is refused.
        reads_global_state: True if the critic uses a game's `state()`. The state and the agent's one-hot identity then
            arrive as one more `critic_only` part, named `state`.
        traceable: True if `loss` and `decide` run the same tensor operations at every call, with no decisions in
            Python, so that they may be recorded. Subclasses do not inherit it.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    # The dotted name of a `Workers` class that trains this algorithm in place of rlpipe's runners and learners.
    workers: ClassVar[str | None] = None
    state_size = 0
    factored_actions: ClassVar[bool] = False
    reads_reward = False
    has_value: ClassVar[bool] = True
    has_critic: ClassVar[bool] = False
    reads_global_state: ClassVar[bool] = False

    def __init__(self, settings: S, spec: EnvSpec, network: NetworkConfig) -> None:
        self.settings = settings
        self.spec = spec
        self.network = network
        self.run_clock = Clock(settings)

    @abstractmethod
    def make_module(self) -> M:
        """Build a new `nn.Module` with all the weights. Its buffers are sent to runners and checkpointed too."""

    @abstractmethod
    def decide(self, module: M, inputs: Inputs) -> Decision[Tensor]:
        """Compute one step of the policy, in runners and evaluations. Use only torch, so that it can be exported.

        Args:
            module: The module from `make_module`, in evaluation mode.
            inputs: The policy's inputs in B environments.
        """

    def sample(self, decision: Decision[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """Sample actions from the policy. A deterministic policy returns its greedy actions."""
        return decision.action

    def learning_reward(self, reward: np.ndarray) -> np.ndarray:
        """The reward to learn from. Reported returns always use the environment's own.

        Args:
            reward: The environment's rewards, in an array of any shape. The export of a recurrent policy passes a
                tensor.
        """
        return reward

    def check(self, config: Experiment) -> None:
        """Raise ConfigError if the run's other settings cannot work with this algorithm."""

    def replay_bytes_per_step(self, replay: ReplayConfig) -> int:
        return 0


class Algorithm(BaseAlgorithm[S, M]):
    """An algorithm that rlpipe's own runners and learners train. Subclass `OffPolicy` or `OnPolicy`."""

    has_target: bool  # whether there is a target network; if not, `target` is the module itself
    scales_rewards = True  # whether the module's `reward_unit`, if it has one, is fitted to the rewards
    # Whether the first unit is the largest reward magnitude in a batch, or else the mean of its nonzero magnitudes.
    unit_is_largest_reward: ClassVar[bool] = True
    # Rewards are clipped at this multiple of the largest reward magnitude that recurs.
    outlier_factor: ClassVar[float] = 10
    # While all rewards so far have been costs, a positive reward is clipped at this multiple instead.
    first_prize_factor: ClassVar[float] = 100

    @abstractmethod
    def make_postprocessor(self) -> Postprocessor: ...

    def extra_columns(self) -> dict[str, Column]:
        """Declare which notes of `explore` are stored with every step. `loss` finds them in `batch.notes`."""
        return {}

    @abstractmethod
    def explore(
        self, decision: Decision[np.ndarray], rank: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Arrays]:
        """Return the actions to execute, and a dict of notes `[B, ...]` to add to the runner's rows, all in NumPy.

        Each runner has its own instance of the algorithm, and calls this once at each step.

        Args:
            decision: The result of `decide`.
            rank: `[B]`, each environment's place among all those of the run, from 0 to 1.
            rng: This runner's random generator.
        """

    def take_in(self, module: M, rows: Arrays) -> Arrays:
        """Called in a learner as each fragment arrives. Buffers that it sets reach the runners and the checkpoints.

        Returns a dict of arrays of any shape, whose means are logged under `exploration/`.

        Args:
            module: The module that is trained. With several learners, each has its own, and the first learner's is
                saved.
            rows: `action`, `reward`, `first`, `terminated`, `final`, the `extra_columns`, and `obs/NAME` for each part
                of the observations, `[T, B, ...]` each. An off-policy algorithm gets only the newest frame of a frame
                stack.
        """
        return {}

    @abstractmethod
    def loss(self, module: M, target: M, batch: Any, weights: Tensor) -> Loss:
        """Compute the mean loss over a batch. It runs in the learners.

        Args:
            module: The module that is trained.
            target: Its frozen copy, in evaluation mode. For an on-policy algorithm, it is the module itself.
            batch: `Transitions` or `Sequences` off-policy, and `Steps` or `Rollouts` on-policy.
            weights: `[B]`, the items' importance weights.
        """

    def loss_in_units(self, module: M, target: M, batch: Any, weights: Tensor) -> Loss:
        """The loss that the learner minimises. Override it if `loss` must be converted to the reward unit."""
        return self.loss(module, target, batch, weights)

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        """Build the optimiser, which is Adam by default.

        It is called again whenever a scheduled setting changes. The new optimiser's options, such as its learning rate,
        are then copied to the one in use.

        Args:
            parameters: The module's parameters that require a gradient.
        """
        return Adam(parameters, self.settings.lr, eps=1e-5)

    def make_optimizers(self, module: M) -> dict[str, Optimizer]:
        """Build several optimisers, by name. Each of them steps once in every update.

        By default there is a single one, which `make_optimizer` builds for all trainable parameters.

        Args:
            module: The module that is trained.
        """
        return {"main": self.make_optimizer([p for p in module.parameters() if p.requires_grad])}

    def make_scheduler(self, optimizer: Any) -> LRScheduler | None:
        """Build a torch learning-rate scheduler for an optimiser, or return None. It steps after every update.

        Args:
            optimizer: One of the optimisers from `make_optimizers`. The method is called once for each.
        """
        return None

    def begin_round(self, module: M, batch: Any, group: Group) -> None:
        """Called with all steps of an on-policy round, before its first update, on all learners at once."""

    def update_target(self, module: M, target: M, updates: int) -> None:
        """Update the target network. It is called after every update.

        Args:
            module: The module that is trained.
            target: Its frozen copy, to be changed in place.
            updates: The number of updates so far, which is 1 after the run's first.
        """

    def epsilons(self, rank: np.ndarray) -> np.ndarray | None:  # [B] -> [B]
        """Each environment's chance of a random action, if that is how the algorithm explores."""
        return None


def make_algorithm(config: Mapping[str, Any], spec: EnvSpec, network: NetworkConfig) -> BaseAlgorithm:
    kind, settings = parse_algorithm(config)
    return kind(settings, spec, network)


def algorithm_class(config: Mapping[str, Any]) -> type[BaseAlgorithm]:
    target = as_target(config.get("_target_"))
    kind = import_subclass("algorithm._target_", target, BaseAlgorithm, "OffPolicy or rlpipe.OnPolicy")
    if inspect.isabstract(kind):
        raise ConfigError(f"algorithm._target_={target} lacks {', '.join(sorted(kind.__abstractmethods__))}.")
    return kind


def parse_algorithm(config: Mapping[str, Any]) -> tuple[type[BaseAlgorithm], Settings]:
    """The class that `_target_` names, and the other keys as its settings."""
    kind = algorithm_class(config)
    settings = parse(
        kind.settings_type, {key: value for key, value in config.items() if key != "_target_"}, "algorithm"
    )
    if kind.workers and (scheduled := settings.values_at(0)):
        raise ConfigError(f"{kind.__name__} follows no schedule.\nGive algorithm.{min(scheduled)} one number.")
    return kind, settings
