"""Algorithms that learn from a dataset alone, and the policy network that the built-in ones share."""

from abc import abstractmethod
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import Decision, M, Settings
from rlpipe.algorithms.off_policy import OffPolicy, OffPolicySettings
from rlpipe.networks.choices import forbid, mask_of
from rlpipe.networks.custom import make_network
from rlpipe.networks.distributions import Distribution, Laplace, WithinBounds, policy_over
from rlpipe.replay.views import Transitions
from rlpipe.spec.config import Experiment, NetworkConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.section import Count
from rlpipe.spec.spaces import EnvSpec

_LOG_STD_RANGE = -5, 2


class OfflineSettings(OffPolicySettings):
    """The settings of every algorithm that learns from a dataset.

    Attributes:
        n_step: The steps of logged reward in a target. Above 1, values are biased towards those of the controller that
            made the logs.
    """

    n_step: Count = 1


O = TypeVar("O", bound=OfflineSettings)  # noqa: E741


class Offline(OffPolicy[O, M]):
    """Learns from the dataset that `data.path` names, and never explores. Its batches are `Transitions`.

    Attributes:
        merit_is: A description of what `merit` measures, which the console shows.
    """

    settings_type: ClassVar[type[Settings]] = OfflineSettings
    merit_is: ClassVar[str] = "the algorithm's merit"

    @abstractmethod
    def merit(self, module: M, batch: Transitions) -> Tensor:
        """Score the policy at each held-out step, `[B]`. With `env=none`, the mean score chooses the `best` policy.

        Higher is better, and the scores of different checkpoints must be comparable. A loss whose targets or weights
        change with the network is therefore not suitable.

        Args:
            module: The module of the policy to score, in evaluation mode.
            batch: Single steps in random order, from episodes that were not trained on.
        """

    def explore(
        self, decision: Decision[np.ndarray], rank: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Arrays]:
        return self.sample(decision, rng), {}

    def sample(self, decision: Decision[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        extras = {name: torch.from_numpy(extra) for name, extra in decision.extras.items()}
        if "output" not in extras:
            return decision.action
        return policy_over(self.spec.actions, extras["output"], extras.get("log_std")).sample(rng).numpy()

    def check(self, config: Experiment) -> None:
        if not config.replay.enabled:
            raise ConfigError(f"{type(self).__name__} keeps its dataset in a replay.\nLeave replay= out.")
        if self.settings.batch_size < (learners := config.cluster.num_learners):
            raise ConfigError(f"{learners} learners cannot share a batch.\nRaise algorithm.batch_size.")


class PolicyHead(nn.Linear):
    """Maps features to [..., actions.n]: the logits of discrete choices, then the means of continuous actions.

    The mean of a bounded action passes through tanh, and the distribution is centred on the result. So an action at
    its bound has an ordinary density, and needs no atanh.
    """

    def __init__(self, size: int, spec: EnvSpec) -> None:
        super().__init__(size, spec.actions.n)
        self.within_bounds = WithinBounds(spec.actions)
        with torch.no_grad():  # start where tanh is steep
            self.weight.mul_(0.1)

    def forward(self, features: Tensor) -> Tensor:
        return self.within_bounds.forward(super().forward(features))


class Actor(nn.Module):
    """A policy for any action space. Its parts are named as in PPO, SAC and DPG, so that those can load its weights.

    Continuous actions have a Laplace likelihood, so that a minority of random actions in the logs hardly moves the
    policy. When it draws an action, the noise is Gaussian as in those algorithms, with the same deviation.
    """

    def __init__(self, spec: EnvSpec, net: NetworkConfig) -> None:
        super().__init__()
        self.spec, self.encoder = spec, make_network(spec, net)
        self.policy = PolicyHead(self.encoder.size, spec)
        self.log_std = new_log_std(spec)

    def forward(self, obs: dict[str, Tensor]) -> Distribution:
        return self.distribution(self.policy.forward(self.encoder.forward(obs)), self.log_std, obs)

    def distribution(self, output: Tensor, log_std: Tensor | None, obs: dict[str, Tensor]) -> Distribution:
        log_std = None if log_std is None else log_std.clamp(*_LOG_STD_RANGE)
        return policy_over(self.spec.actions, forbid(output, mask_of(self.spec, obs)), log_std, Laplace)

    def decision(self, obs: dict[str, Tensor], mask: Tensor | None, value: Tensor, state: Tensor) -> Decision[Tensor]:
        extras = {"output": forbid(self.policy.forward(self.encoder.forward(obs)), mask)}
        if self.log_std is not None:
            extras["log_std"] = self.log_std.clamp(*_LOG_STD_RANGE).expand(value.shape[0], -1)
        greedy = policy_over(self.spec.actions, extras["output"], extras.get("log_std")).mode()
        return Decision(greedy, value, state, extras)


def new_log_std(spec: EnvSpec) -> nn.Parameter | None:
    """A log standard deviation for each continuous entry of an action. It does not depend on the state."""
    numbers = spec.actions.num_continuous
    return nn.Parameter(torch.full((numbers,), -0.5)) if numbers else None
