"""What Ape-X DQN and R2D2 share: the epsilon ladder, the target network and the optimiser."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from rlpipe.algorithms.base import Decision, M, Optimizer
from rlpipe.algorithms.clock import in_use
from rlpipe.algorithms.off_policy import OffPolicy, OffPolicySettings
from rlpipe.compat.kernels import copy_
from rlpipe.networks.choices import FORBIDDEN, ActionValues
from rlpipe.ops import advantage_learning_target, huber
from rlpipe.ops.adam import Adam
from rlpipe.ops.rmsprop import CentredRMSProp
from rlpipe.spec.actions import BoxActions, DiscreteActions, FactoredActions
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.section import Count, Fraction, NonNegative, Positive
from rlpipe.spec.spaces import EnvSpec


class QSettings(OffPolicySettings):
    """The settings of Q-learning.

    Attributes:
        dueling: Whether the head has separate streams for the state's value and the actions' advantages.
        target_update_every: The number of updates between two copies of the weights to the target network. At 1, the
            targets are computed with the online network, which saves a forward pass, unless it has BatchNorm or
            dropout. A loss of your own still gets a frozen copy.
        epsilon_base: The chance of a random action in the environment that explores most. Environment i of N has the
            chance base^(1 + alpha i / (N - 1)), where alpha is `epsilon_alpha`. If there is only one environment, the
            exponent is 1 + 0.2 alpha.
        epsilon_alpha: How steeply the chance of a random action falls from the first environment to the last. With 0,
            all explore alike.
        advantage_learning: An action's target is lowered by this share of its gap to the best action (Bellemare et al.,
            2016, arXiv:1512.04860). The best action's target is unchanged. 0 turns it off.
        clip_rewards: Whether to learn from rewards that are clipped to [-1, 1]. Reported returns are never clipped.
        normalize_rewards: Whether errors and priorities are measured in a unit that is fitted to the rewards, so that
            the rewards' scale does not matter. Reported values stay in the environment's units. `auto` means true,
            unless `init_from` names a run that had it off. See docs/environments.md#rewards.
        huber_delta: The error beyond which the loss grows linearly, in the reward unit if there is one. `null` gives
            the squared error.
        optimizer: Adam, or the Ape-X paper's centred RMSProp, whose epsilon is inside the square root.
        optimizer_eps: The optimiser's epsilon.
        lr_factor: A factor on every learning rate. Some environments' defaults give it a falling schedule, so that the
            rate decays from whatever `lr` you choose. If `lr` itself has a schedule, the factor is set to 1.
    """

    dueling: bool
    target_update_every: Count
    epsilon_base: Fraction
    epsilon_alpha: NonNegative
    advantage_learning: Annotated[Fraction, Field(lt=1)]
    clip_rewards: bool
    normalize_rewards: bool = True
    huber_delta: Positive | None
    optimizer: Literal["adam", "rmsprop"]
    optimizer_eps: Positive
    lr_factor: Positive = 1.0

    @model_validator(mode="wrap")
    @classmethod
    def _own_schedule_wins(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        """A schedule of `lr` replaces the decay that a tuned config sets through `lr_factor`."""
        has_schedule = isinstance(values, dict) and isinstance(values.get("lr"), list | tuple)
        return validate(values | {"lr_factor": 1.0} if has_schedule else values)


Q = TypeVar("Q", bound=QSettings)


class QLearning(OffPolicy[Q, M]):
    factored_actions = True

    def __init__(self, settings: Q, spec: EnvSpec, network: NetworkConfig) -> None:
        super().__init__(settings, spec, network)
        if not isinstance(spec.actions, DiscreteActions | FactoredActions):
            raise ConfigError(
                f"Q-learning needs discrete actions, and this environment's are {spec.actions.describe()}.\n"
                f"Try {'algorithm=apex_dpg or ' * isinstance(spec.actions, BoxActions)}algorithm=ppo, "
                "or wrap it to take Discrete actions."
            )
        self._values = ActionValues(spec.actions)
        self.scales_rewards = settings.normalize_rewards

    def epsilons(self, rank: np.ndarray) -> np.ndarray:  # [B] -> [B]
        return self.settings.epsilon_base ** (1 + self.settings.epsilon_alpha * rank)

    def explore(
        self, decision: Decision[np.ndarray], rank: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Arrays]:
        q, actions, greedy = decision.extras["q"], self.spec.actions, decision.action  # [B, A], and [B] or [B, K]
        action, is_random = greedy, (self.epsilons(rank) > rng.random(greedy.shape).T).T  # drawn for each choice
        if np.count_nonzero(is_random):
            mask: Any = q > FORBIDDEN if self.spec.action_mask else None
            action = np.where(is_random, actions.random(rng, len(q), mask), greedy)
        if greedy.ndim == 1:
            return action, {"q_taken": q[np.arange(len(q)), action], "q_max": q.max(-1)}
        q_taken, q_max = (np.take_along_axis(q, a + actions.first_options, 1).mean(1) for a in (action, greedy))
        return action, {"q_taken": q_taken, "q_max": q_max}

    def learning_reward(self, reward: np.ndarray) -> np.ndarray:
        return reward.clip(-1, 1) if self.settings.clip_rewards else reward

    def widen_gap(self, target: Tensor, q_taken: Tensor, q_max: Tensor) -> Tensor:  # [...] each
        alpha = self.settings.advantage_learning
        return advantage_learning_target(target, q_taken, q_max, alpha) if in_use(alpha) else target

    def penalty(self, error: Tensor, weights: Tensor, unit: Tensor | float = 1.0) -> Tensor:  # [N], [N] -> []
        """The weighted sum of half the squared errors, or of Huber losses with a threshold of `huber_delta * unit`."""
        delta = self.settings.huber_delta
        return torch.dot(weights, 0.5 * error * error if delta is None else huber(error / unit, delta) * unit**2)

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        kind = CentredRMSProp if self.settings.optimizer == "rmsprop" else Adam
        return kind(parameters, lr=self.settings.lr, eps=self.settings.optimizer_eps)

    def update_target(self, module: M, target: M, updates: int) -> None:
        if "mirrored" not in vars(target):
            always = self.settings.target_update_every == 1 and not _depends_on_mode(module)
            # If we copy at every update, we cache the lists of tensors, since finding them costs more than the copy.
            vars(target)["mirrored"] = _tensors(target, module) if always else None
        if updates % self.settings.target_update_every == 0:
            with torch.no_grad():
                copy_(*vars(target)["mirrored"] or _tensors(target, module))


def is_current(target: nn.Module) -> bool:
    """Whether the target always has the trained module's weights, so that a loss can save a pass through it."""
    return bool(vars(target).get("mirrored"))


def _tensors(*modules: nn.Module) -> list[list[Tensor]]:
    return [[*module.parameters(), *module.buffers()] for module in modules]


def _depends_on_mode(module: nn.Module) -> bool:
    """Whether the module has BatchNorm or dropout. The target runs in evaluation mode, so its outputs would differ."""
    marks = (vars(layer).get(name) for layer in module.modules() for name in ("track_running_stats", "p", "dropout"))
    return any(mark for mark in marks if isinstance(mark, int | float))
