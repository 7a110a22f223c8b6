"""Algorithms that train on each round of fresh fragments, and then discard it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import Algorithm, Decision, M, Settings
from rlpipe.spec.config import ClusterConfig, Experiment
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.fragment import NO_ITEM, Arrays
from rlpipe.spec.section import Count, Whole


class OnPolicySettings(Settings):
    """The settings of every algorithm that learns from fresh steps. A round is one fragment from each runner.

    Attributes:
        batch_size: About how many steps one update trains on. A round is split evenly, and the size is then rounded by
            up to 3% or to a whole step, so that a few recorded updates serve the whole run. Some steps are therefore
            used once more or once less than `num_epochs` says.
        num_epochs: The learner's passes over each round, which is one fragment from each runner.
        max_policy_lag: The most rounds by which a fragment's weights may trail the learner's. The learner asks for no
            more fragments than it can use, and drops those that are late. With 0, acting and learning take turns.
            `null` accepts any lag.
    """

    num_epochs: Count
    max_policy_lag: Whole | None


P = TypeVar("P", bound=OnPolicySettings)


class OnPolicy(Algorithm[P, M]):
    """Learns from each round of fresh fragments. Its batches are `Steps`.

    Attributes:
        time_major: True to get `Rollouts` instead, which are whole fragments in time order, with the recurrent state.
    """

    settings_type: ClassVar[type[Settings]] = OnPolicySettings
    has_target = False
    time_major = False
    # The limit is high because steps are not replayed. The first few large rewards must count in full, or the policy
    # may move away before they recur.
    outlier_factor = 1000

    @abstractmethod
    def annotate(self, rows: Mapping[str, Tensor], next_value: Tensor) -> dict[str, Tensor]:
        """Compute the notes `[T, B, ...]` that `loss` needs, such as advantages. It runs in the runners.

        Args:
            rows: `action`, `reward`, `terminated`, `final` and the notes of `explore`, each `[T, B]`.
            next_value: `[B]`, the value of the observation after the last row.
        """

    def sample(self, decision: Decision[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        return self.explore(decision, np.ones(len(decision.value)), rng)[0]

    def make_postprocessor(self) -> "_Notes":
        return _Notes(self)

    def fragments_per_round(self, cluster: ClusterConfig, num_learners: int) -> int:
        """The number of fragments that each learner gathers for one round."""
        return cluster.runners_per_learner

    def check(self, config: Experiment) -> None:
        if config.replay.enabled:
            raise ConfigError(
                f"{type(self).__name__} is on-policy, and cannot learn from a replay.\n"
                "Leave replay= out, or use replay=none."
            )


class _Notes:
    whole_stacks = True  # the queue keeps no earlier rows from which frame stacks could be rebuilt

    def __init__(self, algorithm: OnPolicy) -> None:
        self._algorithm = algorithm
        self.needs_state = algorithm.time_major and algorithm.state_size > 0
        self._last: Arrays = {}  # the row before this fragment

    def postprocess(self, module: nn.Module, rows: Arrays, next_value: Callable[[], np.ndarray]) -> dict[str, Any]:
        tensors = {name: torch.from_numpy(column) for name, column in rows.items()}
        notes = {
            name: x.numpy() for name, x in self._algorithm.annotate(tensors, torch.from_numpy(next_value())).items()
        }
        fields: dict[str, Any] = {"priority": np.full(rows["final"].shape, NO_ITEM, np.float32), "notes": notes}
        if self._algorithm.time_major:
            notes["prev_action"] = self._previous("action", rows, self._algorithm.spec.actions.blank(1)[0])
            notes["prev_reward"] = self._previous("reward", rows, 0)
        if self.needs_state:  # each environment's whole fragment is one item
            fields["priority"][-1], fields["item_state"] = 1, rows["state"][0]
        return fields

    def _previous(self, name: str, rows: Arrays, blank: Any) -> np.ndarray:  # [T, B, ...]
        previous = np.concatenate([self._last.get(name, rows[name][:1]), rows[name][:-1]])
        previous[rows["episode_step"] == 0], self._last[name] = blank, rows[name][-1:]
        return previous
