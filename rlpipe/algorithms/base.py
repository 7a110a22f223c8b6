"""What the plumbing asks of an algorithm."""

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
from rlpipe.spec.config import Count, Experiment, Fraction, NetworkConfig, Positive, ReplayConfig, parse
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.fragment import Arrays, Column
from rlpipe.spec.group import Group
from rlpipe.spec.opt_in import OptIn
from rlpipe.spec.section import ScheduledSection
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.targets import as_target, import_subclass
from rlpipe.spec.trees import node


class Settings(ScheduledSection):
    """The settings that every algorithm has.

    Attributes:
        lr: The learning rate of all of the algorithm's optimisers.
        gamma: The discount for each step. Rewards count for about 1 / (1 - gamma) steps ahead.
        batch_size: The steps that one update trains on, over all learners.
        max_grad_norm: A gradient with a larger norm is scaled down to this one. `null` turns that off.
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
    """What a policy knows at one step of B environments. All but `obs` are blank at an episode's start.

    Attributes:
        obs: By part, `[B, ...]`.
        prev_action: `[B]` or `[B, D]`, the one executed; -1 or zeros when blank.
        prev_reward: `[B]`, as `learning_reward` gives it.
        state: `[B, state_size]`, from before `obs` was seen.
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
    """`decide` makes it of tensors, and `explore` gets it as NumPy arrays.

    Attributes:
        action: The greedy one: `[B]` or for factored actions `[B, K]` numbers from 0, or `[B, D]` floats,
            from -1 to 1 where the space has bounds.
        value: `[B]`, in units of reward.
        state: `[B, state_size]`, after the observation was seen.
        extras: `[B, ...]` each, for `explore`. Q-learning gives the action values as `q`.
        streams: In `explore`, the index `[B]` of each row's stream among the runner's, since in a game only some
            agents have a turn. None if row i is stream i, as with one agent.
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
        total: A scalar, which all optimisers descend.
        priorities: `[B]`, the items' new ones. None leaves them as they are.
        metrics: Scalars, logged under `learners/`.
        count: What `total` is a mean over, if not the B items. It weighs this learner's gradient among several.
    """

    total: Tensor
    priorities: Tensor | None = None
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)
    count: Tensor | None = None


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


class BaseAlgorithm(OptIn, ABC, Generic[S, M]):
    """All that acting takes. It holds no weights: every worker builds its own from the config.

    Attributes:
        settings_type: The pydantic class that checks the keys under `algorithm`. Extend the parent's.
        settings: Its instance. A setting with a schedule reads as its current value, so read it where you use it.
        spec: The environment's spaces.
        network: The `network` config, for `make_network`.
        run_clock: The run's `env_steps` and `updates`.
        state_size: The floats of recurrent state for each environment.
        factored_actions: True if it takes several discrete choices as actions `[B, K]`. Otherwise it gets one action
            for each combination. It is the default of `env.factored_actions`.
        reads_reward: True if `decide` reads `inputs.prev_reward`. A loaded policy then insists on being given it.
        has_value: False if the value that `decide` gives means nothing. A loaded or exported policy then has none.
        has_critic: True if only its value estimates read the parts of `spec` that are `critic_only`, and its actions
            never do. Otherwise `network.critic_only` is refused.
        reads_global_state: True if its critic wants a game's `state()`. That then arrives, with the agent's one-hot
            identity, as one more `critic_only` part named `state`.
        traceable: True if `loss` and `decide` decide nothing in Python, so that they may be recorded.
            No subclass inherits it.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    workers: ClassVar[str | None] = None  # the dotted name of `Workers` that train it, in place of rlpipe's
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
        """A new `nn.Module` with all the weights. Its buffers reach the runners and checkpoints too."""

    @abstractmethod
    def decide(self, module: M, inputs: Inputs) -> Decision[Tensor]:
        """One step of acting, in runners and evaluations. It uses torch alone, so that it can be exported.

        Args:
            module: What `make_module` gave, in evaluation mode.
            inputs: What the policy knows in B environments.
        """

    def sample(self, decision: Decision[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """Actions drawn from the policy. A deterministic one has only its greedy action."""
        return decision.action

    def learning_reward(self, reward: np.ndarray) -> np.ndarray:
        """The reward to learn from. Reported returns always use the environment's own.

        Args:
            reward: The environment's, of any shape. The export of a recurrent policy passes a tensor.
        """
        return reward

    def check(self, config: Experiment) -> None:
        """Raise ConfigError if the run's other settings cannot work with this algorithm."""

    def replay_bytes_per_step(self, replay: ReplayConfig) -> int:
        return 0


class Algorithm(BaseAlgorithm[S, M]):
    """One that rlpipe's own runners and learners train. Subclass `OffPolicy` or `OnPolicy`."""

    has_target: bool  # without one, `target` is the module itself
    scales_rewards = True  # whether the module's `reward_unit`, if it has one, follows the rewards
    unit_is_largest_reward: ClassVar[bool] = True  # of the first batch; otherwise it is their mean size
    outlier_factor: ClassVar[float] = 10  # rewards are clipped at so many times the largest that recurs
    first_prize_factor: ClassVar[float] = 100  # or at this, for a positive reward where steps have only cost so far

    @abstractmethod
    def make_postprocessor(self) -> Postprocessor: ...

    def extra_columns(self) -> dict[str, Column]:
        """The notes of `explore` that are stored with every step. `loss` finds them in `batch.notes`."""
        return {}

    @abstractmethod
    def explore(
        self, decision: Decision[np.ndarray], rank: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Arrays]:
        """The actions to execute, and a dict of notes `[B, ...]` that join the runner's rows. All in NumPy.

        Each runner has an instance of the algorithm to itself, and calls this once a step.

        Args:
            decision: What `decide` gave.
            rank: `[B]`, each environment's place among all those of the run, from 0 to 1.
            rng: This runner's generator.
        """

    def take_in(self, module: M, rows: Arrays) -> Arrays:
        """Called in a learner as each fragment arrives. Buffers that it sets reach the runners and the checkpoints.

        Returns arrays of any shape, whose means are logged under `exploration/`.

        Args:
            module: The one that is trained. Each of several learners has its own, and the first one's is saved.
            rows: `action`, `reward`, `first`, `terminated`, `final`, the `extra_columns`, and `obs/NAME` for each part
                of the observations, `[T, B, ...]` each. Off-policy, a stack of frames has only its newest one.
        """
        return {}

    @abstractmethod
    def loss(self, module: M, target: M, batch: Any, weights: Tensor) -> Loss:
        """A mean over the batch, in the learners.

        Args:
            module: The one that is trained.
            target: Its frozen copy in evaluation mode, or on-policy the module itself.
            batch: `Transitions` or `Sequences` off-policy, and `Steps` or `Rollouts` on-policy.
            weights: `[B]`, the items' importance weights.
        """

    def loss_in_units(self, module: M, target: M, batch: Any, weights: Tensor) -> Loss:
        """What the learner descends: `loss`, counted in the reward's unit."""
        return self.loss(module, target, batch, weights)

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        """Adam by default. It is asked again when a schedule moves, and the new one's options are taken over.

        Args:
            parameters: Those of the module that require a gradient.
        """
        return Adam(parameters, self.settings.lr, eps=1e-5)

    def make_optimizers(self, module: M) -> dict[str, Optimizer]:
        """For several, by name. Each steps once in every update. By default, `make_optimizer` of all parameters.

        Args:
            module: The one that is trained.
        """
        return {"main": self.make_optimizer([p for p in module.parameters() if p.requires_grad])}

    def make_scheduler(self, optimizer: Any) -> LRScheduler | None:
        """One of torch's for an optimiser that `make_optimizers` gave. It steps after every update.

        Args:
            optimizer: Each of them in turn.
        """
        return None

    def begin_round(self, module: M, batch: Any, group: Group) -> None:
        """Called with all steps of an on-policy round, before its first update, on all learners at once."""

    def update_target(self, module: M, target: M, updates: int) -> None:
        """Called after every update, with their number so far.

        Args:
            module: The one that is trained.
            target: Its frozen copy, to be changed in place.
            updates: 1 after the run's first.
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
