"""What the learner and the evaluator tell the trial."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from rlpipe.spec.fragment import Arrays
from rlpipe.spec.lineup import SOLE, of_policy
from rlpipe.spec.metrics import Tally
from rlpipe.spec.rivals import Pool

SLICE_S = 0.25  # workers answer about this often, which limits the delay of a report or an interrupt
# This key of `Evaluation.by_episode` holds the returns against the pool, in competitive games without self-play.
AGAINST_POOL = "return_against_pool"


@dataclass(frozen=True)
class Counters:
    time_s: float = 0.0
    env_steps: int = 0
    trained_steps: int = 0
    updates: int = 0
    # The parts of `steps` and `time_s` whose learning was lost when the run went back to a checkpoint.
    lost_steps: int = 0
    lost_s: float = 0.0

    @property
    def steps(self) -> int:
        """The run's clock: its env steps, or its updates if it learns from a dataset and so takes none."""
        return self.env_steps or self.updates

    @property
    def kept_steps(self) -> int:
        """The steps that the budget and the schedules count."""
        return self.steps - self.lost_steps

    def describe(self) -> str:
        return f"{self.steps:,} {'updates' if self.steps > self.env_steps else 'env steps'}"

    def continued_to(self, reached: "Counters") -> "Counters":
        """The counters for resuming from a checkpoint that has these, after the run had already got to `reached`.

        No count ever decreases. The steps and the time between the checkpoint and `reached` are counted as lost.
        """
        steps, seconds = max(0, reached.steps - self.steps), max(0.0, reached.time_s - self.time_s)
        return Counters(
            self.time_s + seconds,
            max(self.env_steps, reached.env_steps),
            max(self.trained_steps, reached.trained_steps),
            max(self.updates, reached.updates),
            self.lost_steps + steps,
            self.lost_s + seconds,
        )


@dataclass(frozen=True)
class Snapshot:
    """The policy at one moment of a run."""

    counters: Counters
    weights: Arrays
    learner: Arrays = field(default_factory=dict)  # target network and optimiser, in a full checkpoint
    # For each learner and policy, the state of its feed and its random generators, as JSON.
    parts: list[dict[str, Any]] = field(default_factory=list)
    pool: Pool = ()  # the earlier policies, in a full checkpoint or a snapshot for evaluation

    def of(self, policy: str) -> "Snapshot":
        """The part of this snapshot that belongs to one policy, with the whole run's counters."""
        parts = [part for part in self.parts if part.get("policy", SOLE) == policy]
        return Snapshot(self.counters, of_policy(policy, self.weights), of_policy(policy, self.learner), parts)


@dataclass(frozen=True)
class Progress:
    counters: Counters
    tally: Tally  # since the last Progress
    gauges: dict[str, float]  # metrics that add up over learners, such as the replay's size
    to_evaluate: Snapshot | None = None
    to_keep: Snapshot | None = None
    stop_reason: str | None = None  # the key under `stop` that was reached


@dataclass(frozen=True)
class EvaluationRequest:
    snapshot: Snapshot
    seed: int
    episodes: int
    side: tuple[str, ...] = ()  # the policies whose teams are scored; by default, all
    at_random: bool = False  # a random player takes the policies' place
    # Without an environment, this asks for the held-out episodes that play no part in choosing the best policy.
    is_for_score: bool = False


@dataclass(frozen=True)
class Evaluation:
    """The episodes that a policy played in one evaluation.

    Attributes:
        returns: Each episode's sum of the environment's rewards. If the environment raised an exception, the episode
            counts as 0, or as twice the lowest return of the run's evaluations if that is negative. With `env=none`,
            this holds the algorithm's merit for each held-out episode instead.
        lengths: The number of steps in each episode.
        env_steps: The run's env steps when the policy was copied for evaluation, or its updates if it learns from a
            dataset.
        info: The mean of each of `env.info_keys`, over the steps that gave it, and of each of `env.final_info_keys`,
            over the episodes that ended with it.
        success_rate: The share of episodes whose last `info` had a true `is_success` or `success`. None if no step
            had either key.
        num_cut: How many episodes reached `evaluation.max_episode_steps` before their end.
        action_share: The share of the steps that took the commonest action, for discrete actions.
        agent_returns: With several agents, the mean return of each agent that the policy played. `returns` holds the
            sums over those agents.
        policy_returns: With several policies, the mean return of each policy, summed over its agents.
        duels: Under self-play: `win_rate`, `draw_rate`, `loss_rate`, `elo` and, once there is a pool, `pool_win_rate`.
        failures: The exceptions that the environment raised, as text, by the index of their episode.
        by_episode: Each episode's own `success_rate` (0 or 1) and `info/KEY`, which is NaN if it lacked the key.
    """

    returns: list[float]
    lengths: list[int]
    env_steps: int = 0
    info: dict[str, float] = field(default_factory=dict)
    success_rate: float | None = None
    num_cut: int = 0
    action_share: float | None = None
    agent_returns: dict[str, float] = field(default_factory=dict)
    duels: dict[str, float] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)
    by_episode: dict[str, list[float]] = field(default_factory=dict, compare=False)
    policy_returns: dict[str, float] = field(default_factory=dict)

    @property
    def mean(self) -> float:
        """The mean of `returns`."""
        return sum(self.returns) / len(self.returns)

    @property
    def first_failure(self) -> str | None:
        """The first of `failures`, if there is any."""
        return next(iter(self.failures.values()), None)


@dataclass(frozen=True, eq=False)
class Score(Mapping[str, float]):
    """How a run's `best` policy does on fresh episodes that played no part in choosing it.

    It measures `evaluation.metric`, which by default is the return. It is also a mapping that equals `score` in
    summary.json, so `score.mean` and `score["mean"]` are the same.

    Attributes:
        mean: The mean over those episodes.
        low: The lower end of a 95% confidence interval for the policy's true mean.
        high: The upper end of that interval.
        episodes: How many episodes were played.
    """

    mean: float
    low: float
    high: float
    episodes: int

    def __iter__(self) -> Iterator[str]:
        return iter(asdict(self))

    def __len__(self) -> int:
        return len(asdict(self))

    def __getitem__(self, key: str) -> float:
        return asdict(self)[key]

    @classmethod
    def from_summary(cls, summary: Mapping[str, Any] | None) -> "Score | None":
        """Read the score from the contents of a run's summary.json.

        Args:
            summary: The parsed file, or None for a run that has not ended.

        Returns:
            The score, or None if the run has none, as after a failure.
        """
        score = (summary or {}).get("score")
        return cls(score["mean"], score["low"], score["high"], score["episodes"]) if score else None


class Workers(Protocol):
    """A run's runners, learner and evaluator, whether they are in this process or in Ray actors."""

    def wait_until_ready(self) -> None: ...

    def start(self, restore: Snapshot | None) -> None:
        """Begin to train, from a full checkpoint if one is given."""

    def poll(self) -> Progress | Evaluation | None:
        """Let the workers run for a moment, and return any result. Raises WorkerLost if they must all be rebuilt."""

    def stop_training(self) -> list[Progress]:
        """Stop the learner, and return the progress that `poll` has not returned yet. Evaluation continues."""

    def evaluate(self, request: EvaluationRequest) -> None:
        """Start an evaluation, in place of any that is under way."""

    def call_envs(self, calls: str) -> None:
        """Send all of the run's calls so far to the training environments. This may be called before `start`."""

    def set_pool(self, pool: Pool) -> None:
        """Have the runners play against these earlier policies. This may be called before `start`."""

    def checkpoint(self, is_last: bool = False) -> Snapshot:
        """The learner's whole state. Unless `is_last` is true, its replay may still be uploading to a bucket."""

    def roster(self) -> list[dict[str, int | str]]:
        """The role, index, pid and node of each worker."""

    def close(self, for_good: bool = True) -> None:
        """`for_good` is false when new workers will carry the run on."""
