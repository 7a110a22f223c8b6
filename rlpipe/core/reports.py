"""What the learner and the evaluator tell the trial."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from rlpipe.core.fragment import Arrays
from rlpipe.core.metrics import Tally

SLICE_S = 0.25  # workers answer this often, which bounds the delay of a report or an interrupt


@dataclass(frozen=True)
class Counters:
    time_s: float = 0.0
    env_steps: int = 0
    trained_steps: int = 0
    updates: int = 0


@dataclass(frozen=True)
class Snapshot:
    """The policy at one moment of a run."""

    counters: Counters
    weights: Arrays
    learner: Arrays = field(default_factory=dict)  # target network and optimiser, in a full checkpoint
    parts: list[dict[str, Any]] = field(default_factory=list)  # JSON from each learner: its feed and random state


@dataclass(frozen=True)
class Progress:
    counters: Counters
    tally: Tally  # since the last Progress
    gauges: dict[str, float]  # metrics that add up over learners, such as the replay's size
    to_evaluate: Snapshot | None = None
    to_keep: Snapshot | None = None
    stop_reason: str | None = None  # the key under `stop` that was reached


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    lengths: list[int]

    @property
    def mean(self) -> float:
        return sum(self.returns) / len(self.returns)


class Workers(Protocol):
    """A run's runners, learner and evaluator, wherever they live."""

    def wait_until_ready(self) -> None: ...

    def start(self, restore: Snapshot | None) -> None:
        """Begin to train, from a full checkpoint if one is given."""

    def poll(self) -> Progress | Evaluation | None:
        """Let the work go on for a moment, and return what came of it. WorkerLost asks for new workers."""

    def stop_training(self) -> list[Progress]:
        """Stop the learner, and return the progress that `poll` has not. Evaluation goes on."""

    def evaluate(self, snapshot: Snapshot) -> None:
        """Start an evaluation, in place of any that is under way."""

    def checkpoint(self) -> Snapshot:
        """The learner's whole state."""

    def roster(self) -> list[dict[str, int | str]]:
        """The role, index, pid and node of each worker."""

    def close(self, for_good: bool = True) -> None:
        """`for_good` is false when new workers will carry the run on."""
