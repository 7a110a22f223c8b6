"""The names of metrics, and the running sums that workers send to the trial for its reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field

TIMESTAMP = "timestamp"
TIME = "time_total_s"
SAMPLED = "num_env_steps_sampled_lifetime"
LOST = "num_env_steps_lost_lifetime"
TRAINED = "num_env_steps_trained_lifetime"
UPDATES = "num_updates_lifetime"
EPISODES = "num_episodes_lifetime"
SAMPLED_RATE = "env_steps_per_s"
UPDATE_RATE = "updates_per_s"
RETURN = "env_runners/episode_return_mean"
LENGTH = "env_runners/episode_len_mean"
SUCCESS = "env_runners/success_rate"
# Workers set this once the environment has reported success or failure. It is never logged itself, but the success rate
# is meaningless without it.
TELLS_SUCCESS = "env_runners/tells_success"
HEALTHY = "env_runners/num_healthy"
POLICY_LAG = "env_runners/policy_lag"
RUNNER_WAIT = "env_runners/wait_fraction"
INFERENCE_BATCH = "env_runners/inference_batch_size"
INFO_PREFIX = "env_runners/info/"
AGENT_RETURN_PREFIX = "env_runners/agent_return_mean/"
LADDER_PREFIX = "env_runners/ladder/"
ENV_RESTARTS = "env_runners/num_env_restarts"
RUNNER_RESTARTS = "env_runners/num_restarts"
LEARNER_PREFIX = "learners/"
LOSS = "learners/loss"
GRAD_NORM = "learners/grad_norm"
LEARNER_WAIT = "learners/wait_fraction"
PRIORITY = "learners/priority_mean"
STALE = "learners/num_stale_fragments"
LEARNER_RESTARTS = "learners/num_restarts"
EXPLORATION_PREFIX = "exploration/"
PROFILE_PREFIX = "profile/"
SCHEDULE_PREFIX = "schedules/"
DROPPED = "transport/num_dropped"
EVAL_RETURN = "evaluation/episode_return_mean"
EVAL_LENGTH = "evaluation/episode_len_mean"
EVAL_SUCCESS = "evaluation/success_rate"
EVAL_FAILED = "evaluation/num_failed_episodes"
EVAL_STEPS = "evaluation/env_steps"  # the updates, in a run from a dataset
EVAL_HELD_OUT = "evaluation/held_out"
EVAL_BEST = "evaluation/best_return_mean"
EVAL_AGENT_RETURN_PREFIX = "evaluation/agent_return_mean/"
EVAL_DUELS = tuple(f"evaluation/{name}" for name in ("win_rate", "draw_rate", "loss_rate", "pool_win_rate", "elo"))
EVAL_WINS, EVAL_DRAWS, EVAL_LOSSES, EVAL_POOL_WINS, EVAL_ELO = EVAL_DUELS
SCORE_PREFIX = "score/"  # these appear only in a run's last row
SCORES = tuple(SCORE_PREFIX + key for key in ("mean", "low", "high", "episodes"))
SCORE_MEAN, SCORE_LOW, SCORE_HIGH, SCORE_EPISODES = SCORES
REPLAY_SIZE = "replay/size"
REPLAY_BYTES = "replay/bytes"

IN_EVERY_ROW = (
    *(TIMESTAMP, TIME, SAMPLED, TRAINED, UPDATES, EPISODES, SAMPLED_RATE, UPDATE_RATE),
    *(RETURN, LENGTH, HEALTHY, POLICY_LAG, RUNNER_WAIT),
    *(LOSS, GRAD_NORM, LEARNER_WAIT),
    *(EVAL_RETURN, EVAL_LENGTH, EVAL_STEPS, EVAL_BEST),
    *(REPLAY_SIZE, REPLAY_BYTES),
)

# These count events. Each appears in the rows once its first event has happened, as a total for the run.
EVENTS = (ENV_RESTARTS, RUNNER_RESTARTS, LEARNER_RESTARTS, STALE)

Row = dict[str, float | None]

RECENT_EPISODES = 100
_MOST_WARNINGS = 20


def step_of(row: Mapping[str, float | None]) -> int:
    """The run's clock at a row: its env steps, or its updates if it learns from a dataset."""
    return int(row.get(SAMPLED) or row.get(UPDATES) or 0)


@dataclass
class Tally:
    """Running sums for weighted means, counts of events, and the returns and lengths of the latest episodes."""

    sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    episodes: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add(self, name: str, total: float, weight: float = 1.0) -> None:
        old_total, old_weight = self.sums.get(name, (0.0, 0.0))
        self.sums[name] = (old_total + total, old_weight + weight)

    def count(self, name: str, events: int = 1) -> None:
        self.counts[name] = self.counts.get(name, 0) + events

    def warn(self, message: str) -> None:
        """Add a warning for the user. Repeats are dropped, and so is everything after the first few different ones."""
        if message not in self.warnings and len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(message)

    def add_episodes(self, returns: list[float], lengths: list[int]) -> None:
        self.add(RETURN, sum(returns), len(returns))
        self.add(LENGTH, sum(lengths), len(lengths))
        self._note_recent(returns, lengths, len(returns))

    def merge(self, other: "Tally") -> None:
        for name, (total, weight) in other.sums.items():
            self.add(name, total, weight)
        for name, events in other.counts.items():
            self.count(name, events)
        for message in other.warnings:
            self.warn(message)
        self._note_recent(other.returns, other.lengths, other.episodes)

    def means(self) -> dict[str, float]:
        means = {name: total / weight for name, (total, weight) in self.sums.items() if weight > 0}
        # The mean return and length cover all episodes in the sums. If those are few, the means cover the latest
        # RECENT_EPISODES episodes instead, which may include earlier ones.
        if self.returns and self.sums.get(RETURN, (0, 0))[1] < RECENT_EPISODES:
            means[RETURN] = sum(self.returns) / len(self.returns)
            means[LENGTH] = sum(self.lengths) / len(self.lengths)
        return means

    def _note_recent(self, returns: list[float], lengths: list[int], count: int) -> None:
        self.returns = (self.returns + returns)[-RECENT_EPISODES:]
        self.lengths = (self.lengths + lengths)[-RECENT_EPISODES:]
        self.episodes += count
