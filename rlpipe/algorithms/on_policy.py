"""Algorithms that learn from each round of fresh fragments, and then drop it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import Algorithm, M, Settings
from rlpipe.core.config import Count, Experiment, Whole
from rlpipe.core.errors import ConfigError
from rlpipe.core.fragment import NO_ITEM, Arrays
from rlpipe.core.group import Group
from rlpipe.replay.rollouts import RolloutQueue


class OnPolicySettings(Settings):
    num_epochs: Count
    max_policy_lag: Whole


P = TypeVar("P", bound=OnPolicySettings)


class OnPolicy(Algorithm[P, M]):
    settings_type: ClassVar[type[Settings]] = OnPolicySettings
    has_target = False

    @abstractmethod
    def annotate(self, rows: Mapping[str, Tensor], next_value: Tensor) -> dict[str, Tensor]:
        """The notes [T, B, ...] that `loss` needs.

        `rows` [T, B] has action, reward, terminated, final and the notes of `explore`. `next_value` [B] is of the
        observation after the last row.
        """

    def make_postprocessor(self) -> "_Notes":
        return _Notes(self)

    def make_feed(self, config: Experiment, group: Group, seed: int) -> RolloutQueue:
        cluster, settings = config.cluster, self.settings
        fragments = cluster.runners_per_learner
        rows = fragments * group.size * cluster.rollout_fragment_length * cluster.num_envs_per_env_runner
        minibatches = max(1, rows // settings.batch_size)
        return RolloutQueue(fragments, minibatches, settings.num_epochs, settings.max_policy_lag, seed)

    def check(self, config: Experiment) -> None:
        if config.replay.enabled:
            raise ConfigError(
                f"{type(self).__name__} is on-policy, and cannot learn from a replay.\n"
                "Leave replay= out, or use replay=none."
            )


class _Notes:
    whole_stacks = True  # the queue keeps no earlier rows to rebuild them from
    needs_state = False

    def __init__(self, algorithm: OnPolicy) -> None:
        self._algorithm = algorithm

    def postprocess(self, module: nn.Module, rows: Arrays, next_value: Callable[[], np.ndarray]) -> dict[str, Any]:
        tensors = {name: torch.from_numpy(column) for name, column in rows.items()}
        notes = self._algorithm.annotate(tensors, torch.from_numpy(next_value()))
        return {
            "priority": np.full(rows["final"].shape, NO_ITEM, np.float32),
            "notes": {name: note.numpy() for name, note in notes.items()},
        }
