"""What a run that is not learning can see of the cause."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Iterator

from rlpipe.spec import metrics
from rlpipe.spec.config import Experiment
from rlpipe.spec.reports import Counters, Evaluation, Progress
from rlpipe.spec.results import failure_warning

_FEWEST_STEPS = 10_000  # a shorter run is a trial of the set-up, and is not meant to learn
_EVALUATIONS_IN_A_ROW = 10  # before a sign is told while the run goes on
_FEWEST_EPISODES = 20
_COLLAPSED = 0.99


class Diagnosis:
    """Tells each sign once: when it has lasted, or if it holds at the run's end."""

    def __init__(self, config: Experiment, is_new: bool) -> None:
        self._config, self._is_new = config, is_new
        self._first: list[float] = []  # the returns of the untrained policy
        self._recent: deque[float] = deque(maxlen=metrics.RECENT_EPISODES)
        self._returns: set[float] = set()  # two different ones, at most
        self._unseen_keys = {*config.env.info_keys, *config.env.final_info_keys}
        self._lacks_success = config.evaluation.metric == "success_rate"
        self._streaks: Counter[str] = Counter()
        self._told: set[str] = set()

    def recall(self, returns: list[float]) -> None:
        """Take in returns from before a resume, when the policy may not yet have solved the task."""
        self._note_returns(returns)

    def add_progress(self, progress: Progress) -> None:
        returns = progress.tally.returns
        self._first += returns[: _FEWEST_EPISODES * self._is_new - len(self._first)]
        self._recent.extend(returns)
        self._note_returns(returns)
        sums = progress.tally.sums
        self._unseen_keys = {key for key in self._unseen_keys if not sums.get(metrics.INFO_PREFIX + key, (0, 0))[1]}

    def warnings(self, evaluation: Evaluation, best: float, counters: Counters, is_last: bool) -> list[str]:
        self._note_returns(evaluation.returns)
        self._unseen_keys -= evaluation.info.keys()
        signs = dict(self._signs(evaluation, best)) if counters.env_steps >= _FEWEST_STEPS else {}
        for key in sorted(self._unseen_keys) if self._recent else []:
            is_final = key in self._config.env.final_info_keys
            cause, setting = (
                ("episode has ended with", "final_info_keys") if is_final else ("step has had", "info_keys")
            )
            signs[f"info {key}"] = f"no {cause} info[{key!r}], which env.{setting} asks for. Check its spelling"
        self._lacks_success &= evaluation.success_rate is None
        if self._lacks_success:
            signs["success"] = "evaluation.metric=success_rate, but no evaluation has had info['is_success']"
        self._streaks = Counter({name: self._streaks[name] + 1 for name in signs})
        due = [n for n in signs if n not in self._told and (is_last or self._streaks[n] >= _EVALUATIONS_IN_A_ROW)]
        self._told.update(due)
        lines = [signs[name] for name in due]
        if evaluation.failures and "failures" not in self._told:
            self._told.add("failures")
            lines.append(f"{failure_warning(evaluation)}; see {metrics.EVAL_FAILED}")
        return lines

    def _note_returns(self, returns: list[float]) -> None:
        for value in returns:
            if len(self._returns) < 2:
                self._returns.add(float(f"{value:.9g}"))

    def _signs(self, evaluation: Evaluation, best: float) -> Iterator[tuple[str, str]]:
        config, is_on_policy = self._config, not self._config.replay.enabled
        explore = "a higher algorithm.entropy_coeff" if is_on_policy else "more exploration"
        if "epsilon_alpha" in config.algorithm:
            explore = "algorithm.epsilon_base=0.8 algorithm.epsilon_alpha=3"
        if 2 * evaluation.num_cut > len(evaluation.returns):
            yield (
                "cut",
                (
                    f"{evaluation.num_cut} of {len(evaluation.returns)} evaluation episodes were cut at "
                    f"{config.evaluation.max_episode_steps:,} steps. Give the environment a time limit, or change "
                    "evaluation.max_episode_steps"
                ),
            )
        if len(self._returns) == 1 and self._recent:
            is_zero_sum = not evaluation.mean and any(evaluation.agent_returns.values())
            if is_zero_sum or config.init_from:  # a policy that was taken over may have solved the task already
                return
            yield (
                "no reward",
                (
                    f"no reward has told one episode from another: all have returned {min(self._returns):g}. "
                    f"Try {explore}, more steps, or a reward for progress"
                ),
            )
            return
        if len(self._recent) < _FEWEST_EPISODES or config.env.has_rivals:  # such a run trains against other opponents
            return
        if (config.evaluation.metric, config.evaluation.mode) != ("return", "max"):  # `best` need not be the highest
            return
        training, spread = statistics.fmean(self._recent), statistics.pstdev(self._recent)
        if not (config.evaluation.env or config.evaluation.stochastic) and best < training - max(
            spread, abs(training) / 4
        ):
            cure = "evaluation.stochastic=true" if is_on_policy else "evaluation.epsilon=0.05, or algorithm=r2d2"
            yield (
                "greedy",
                (
                    f"the greedy policy scores at most {best:.4g}, and the exploring one {training:.4g}. "
                    f"It may be stuck in a loop: try {cure}"
                ),
            )
        elif (evaluation.action_share or 0) > _COLLAPSED and best <= self._untrained():
            yield (
                "collapsed",
                (
                    "the policy has collapsed to one action, and does no better than at the start. "
                    f"Try a lower algorithm.lr, or {explore}"
                ),
            )

    def _untrained(self) -> float:
        """What chance could explain of a score, going by the run's first episodes."""
        if len(self._first) < _FEWEST_EPISODES:
            return -math.inf
        return statistics.fmean(self._first) + statistics.pstdev(self._first)
