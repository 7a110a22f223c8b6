"""Algorithms that learn from a replay."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import Algorithm, M, Settings
from rlpipe.ops.returns import n_step_return
from rlpipe.replay.hindsight import HindsightView
from rlpipe.replay.sizes import expected_row_bytes
from rlpipe.replay.views import TransitionView, View
from rlpipe.spec.config import Experiment, ReplayConfig
from rlpipe.spec.errors import ConfigError, DivergedError
from rlpipe.spec.fragment import NO_ITEM, UNRATED, Arrays
from rlpipe.spec.section import Count


class OffPolicySettings(Settings):
    """The settings of every algorithm that learns from a replay.

    Attributes:
        n_step: The steps of real reward in a target, after which it bootstraps from a value estimate. If the episode
            ends sooner, the target bootstraps at a time limit and not at a termination.
    """

    n_step: Count


R = TypeVar("R", bound=OffPolicySettings)


class OffPolicy(Algorithm[R, M]):
    """Learns from a replay. Its batches are `Transitions` of `settings.n_step` steps.

    Attributes:
        hindsight_view: The class that builds its batches in a run with `replay.hindsight`: `HindsightView`, or a
            subclass of that.
        few_steps: The algorithm's own values for `experiment=few_steps`, by dotted config key. A run on a slow
            simulator gets them too, and a run with `init_from` does not. They never replace a value that the user set.
    """

    settings_type: ClassVar[type[Settings]] = OffPolicySettings
    has_target = True
    hindsight_view: ClassVar[type[HindsightView]] = HindsightView
    few_steps: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def few_steps_warm_up(cls, budget: int) -> int:
        """The least `replay.learning_starts` under `experiment=few_steps`, for a run of `budget` env steps."""
        return 0

    def view(self) -> View:
        """The view that builds the batches for `loss` from the replay's rows."""
        return TransitionView(self.settings.n_step, self.settings.gamma)

    def first_priorities(self, module: M, rows: Mapping[str, Tensor]) -> Tensor:
        """The priority `[T, B]` of the item that starts at each of a runner's rows, or -1 where none does.

        Unless this is overridden, a new item gets the largest priority that `loss` has given so far.

        Args:
            module: The runner's copy of the module.
            rows: `action`, `reward`, `terminated`, `final`, `episode_step` and the notes of `explore`. Each is
                `[T + n, B]`, with the n rows that the last item spans beyond its start.
        """
        return as_priorities(torch.full_like(rows["reward"][:-1], UNRATED), rows["final"], self.settings.n_step)

    def batch_steps(self) -> int:
        """The most env steps that one batch trains on."""
        return self.settings.batch_size

    def state_lag(self) -> int | None:
        """How many rows before an item's start its stored recurrent state is taken. None stores no state."""
        return None

    def replay_bytes_per_step(self, replay: ReplayConfig) -> int:
        return expected_row_bytes(self.spec, replay, self.extra_columns())

    def make_postprocessor(self) -> "_Items":
        return _Items(self)

    def check(self, config: Experiment) -> None:
        cluster, replay, window = config.cluster, config.replay, self.view().window(self.spec)
        if not replay.enabled:
            raise ConfigError(f"{type(self).__name__} learns from a replay.\nUse replay=prioritized or replay=uniform.")
        if replay.device == "cuda" and not cluster.num_gpus_per_learner:
            raise ConfigError("replay.device=cuda needs learners with a GPU.\nUse cluster=gpu, or replay.device=auto.")
        if replay.capacity < replay.learning_starts:
            raise ConfigError(
                f"replay.capacity={replay.capacity} is smaller than the warm-up, "
                f"replay.learning_starts={replay.learning_starts}.\nRaise the first or lower the second."
            )
        if self.settings.batch_size < cluster.num_learners:
            raise ConfigError(f"{cluster.num_learners} learners cannot share a batch.\nRaise algorithm.batch_size.")
        if replay.capacity < self.batch_steps():
            raise ConfigError(
                f"replay.capacity={replay.capacity} is too small for one batch of {self.batch_steps()} steps.\n"
                "Raise it, or lower algorithm.batch_size."
            )
        envs = cluster.runners_per_learner * cluster.num_learners * cluster.num_envs_per_env_runner
        if replay.capacity < (least := envs * (cluster.rollout_fragment_length + window.before + 1 + window.after)):
            raise ConfigError(
                f"replay.capacity={replay.capacity} cannot hold a fragment and an item from each of {envs} "
                f"environments.\nRaise it to at least {least}, or lower cluster.num_envs_per_env_runner."
            )


def n_step_target(rows: Mapping[str, Tensor], value: Tensor, n: int, gamma: float, unit: float = 1.0) -> Tensor:
    """The n-step targets [T + n - 1, B] for a runner's rows and values [T + n, B]. Rewards are divided by `unit`."""
    discount = gamma * ~rows["terminated"][:-1]
    return n_step_return(rows["reward"][:-1] / unit, discount, value, n, rows["final"][:-1])


def as_priorities(error: Tensor, final: Tensor, n: int) -> Tensor:  # [T + n - 1, B], [T + n, B] -> [T, B]
    return error.abs().masked_fill(final[:-1], NO_ITEM)[: len(final) - n]


class _Items:
    """The off-policy postprocessor. It gives the priority and stored state of each item that a fragment completes."""

    whole_stacks = False

    def __init__(self, algorithm: OffPolicy) -> None:
        self._algorithm = algorithm
        self.needs_state = algorithm.state_lag() is not None
        self._lag = algorithm.state_lag() or 0
        self._size = self._lag + algorithm.view().window(algorithm.spec).after
        self._tail: Arrays = {}  # the last rows of earlier fragments, where items start that this one completes

    def postprocess(self, module: nn.Module, rows: Arrays, next_value: Callable[[], np.ndarray]) -> dict[str, Any]:
        lag, length = self._lag, len(rows["final"])
        if not self._tail:
            # The first fragment is preceded by padding of final rows, at which no item starts.
            self._tail = {name: np.zeros((self._size, *new.shape[1:]), new.dtype) for name, new in rows.items()}
            self._tail["final"][:] = True
        rows = {name: np.concatenate([self._tail[name], new]) for name, new in rows.items()}
        self._tail = {name: column[length:] for name, column in rows.items()}
        tensors = {name: torch.from_numpy(column[lag:]) for name, column in rows.items()}
        priority = self._algorithm.first_priorities(module, tensors).numpy()
        if not np.isfinite(priority).all():
            raise DivergedError("the loss diverged: the Q-values are NaN or infinite.\nTry a lower algorithm.lr.")
        if not self.needs_state:
            return {"priority": priority}
        t, b = np.nonzero(priority != NO_ITEM)
        starts = t + lag - np.minimum(lag, rows["episode_step"][t + lag, b])
        return {"priority": priority, "item_state": rows["state"][starts, b]}
