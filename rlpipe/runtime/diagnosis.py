"""Detects signs that a run is not learning, and warns about the likely cause."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Iterator

from rlpipe.runtime.decisions import Decision
from rlpipe.spec import metrics
from rlpipe.spec.config import Experiment
from rlpipe.spec.job import Logged, Stream, derive_seed
from rlpipe.spec.reports import Counters, Evaluation, EvaluationRequest, Progress, Score, Snapshot
from rlpipe.spec.results import failure_warning

_FEWEST_STEPS = 10_000  # a shorter run only tests the set-up, and is not expected to learn
_EVALUATIONS_IN_A_ROW = 10  # how long a sign must last to be reported before the run's end
_FEWEST_EPISODES = 20
_COLLAPSED = 0.99
_ENTROPY_FACTOR, _STANDSTILL_FACTOR = metrics.EXPLORATION_PREFIX + "entropy_factor", 16  # see algorithms/standstill.py

_FEWEST_STEPS_FOR_UPDATES, _FEWEST_STEPS_FOR_SCORE = 1_000, 2_000  # a shorter run skips that part of the final review
_FEWEST_SECONDS = 10  # a run with a time limit that lasts this long is reviewed, however few its steps
_HARDLY_ANY_UPDATES, _FEW_UPDATES = 20, 1_000
_SHARE_FOR_CHANCE = 0.1  # of the run's env steps, for the episodes of a random policy
_EARLY_SHARE = 0.25  # a best policy from within this share of an offline run's updates suggests overfitting
# A policy is expected to get this share of the way from a random policy's return to the logs' mean return.
_SHARE_OF_THE_LOGS = 0.75


class Diagnosis:
    """Warns about each sign once: when it has lasted for several evaluations, or if it holds at the run's end."""

    def __init__(self, config: Experiment, is_new: bool, logged: Logged | None = None) -> None:
        self._config, self._is_new, self._logged = config, is_new, logged
        self._first: list[float] = []  # the returns of the untrained policy
        self._longest = 0  # the length of the untrained policy's longest episode, in steps
        self._recent: deque[float] = deque(maxlen=metrics.RECENT_EPISODES)
        self._returns: set[float] = set()  # up to two distinct returns, which show whether the returns ever differ
        self._unseen_keys = {*config.env.info_keys, *config.env.final_info_keys}
        self._lacks_success = config.evaluation.metric == "success_rate"
        self._stands_still = False
        self._standstill_score = -math.inf  # the best score when the policy was first seen to stand still
        self._streaks: Counter[str] = Counter()
        self._told: set[str] = set()

    def recall(self, returns: list[float], is_start: bool = False) -> None:
        """Record returns from before a resume, when the policy may not yet have solved the task.

        With `is_start`, they are the mean returns of the run's first reports.
        """
        self._note_returns(returns)
        if is_start and not self._is_new:
            self._first = returns[:1]

    def add_progress(self, progress: Progress) -> None:
        returns = progress.tally.returns
        if self._is_new:
            if len(self._first) < _FEWEST_EPISODES:
                self._longest = max([self._longest, *progress.tally.lengths])
            self._first += returns[: _FEWEST_EPISODES - len(self._first)]
        self._recent.extend(returns)
        self._note_returns(returns)
        sums = progress.tally.sums
        self._unseen_keys = {key for key in self._unseen_keys if not sums.get(metrics.INFO_PREFIX + key, (0, 0))[1]}
        total, weight = sums.get(_ENTROPY_FACTOR, (0, 0))
        if weight:
            self._stands_still = total / weight >= _STANDSTILL_FACTOR

    def warnings(self, evaluation: Evaluation, best: float, counters: Counters, is_last: bool) -> list[str]:
        self._note_returns(evaluation.returns)
        self._unseen_keys -= evaluation.info.keys()
        if self._stands_still and self._standstill_score == -math.inf and evaluation.mean >= best:
            self._standstill_score = best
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

    def review(self, last: Snapshot, scores: metrics.Row, best: Counters | None = None) -> Decision[list[str]]:
        """Return the warnings that can be decided only at the end of a run's budget.

        If the score leaves it unclear whether the run has learnt, a random policy is evaluated for comparison. `best`
        holds the counters of the best policy.
        """
        config, counters = self._config, last.counters
        if self._logged:
            return (yield from self._review_beside_logs(self._logged, last, scores, best or counters))
        steps = min(counters.env_steps, config.stop.env_steps or math.inf)
        if config.stop.time_s and counters.time_s >= _FEWEST_SECONDS:
            steps = math.inf
        if steps >= _FEWEST_STEPS_FOR_UPDATES and counters.updates < _HARDLY_ANY_UPDATES:
            return [self._too_few_updates(counters)]
        is_explained = self._told & {"cut", "no reward", "greedy", "standstill"}
        if steps < _FEWEST_STEPS_FOR_SCORE or is_explained or not self._scores_returns or not scores:
            return []
        score = _score_in(scores)
        lags = bool(config.evaluation.env) and self._is_far_below_training(score.high)
        if not lags and score.low > max(self._first, default=math.inf):
            return []
        seed, policy = derive_seed(config.seed, Stream.SCORING), Snapshot(counters, last.weights)
        # Random episodes may last far longer than the trained policy's, and the user waits while they are played.
        steps = _SHARE_FOR_CHANCE * counters.env_steps
        affordable = max(config.evaluation.episodes, int(steps / self._longest) if self._longest else 0)
        chance = yield EvaluationRequest(policy, seed, min(score.episodes, affordable), at_random=True)
        if not chance or chance.failures:
            return []
        return list(self._signs_beside_chance(score, chance, counters, lags))

    def _review_beside_logs(
        self, logged: Logged, last: Snapshot, scores: metrics.Row, best: Counters
    ) -> Decision[list[str]]:
        config, updates = self._config, last.counters.updates
        if updates < _FEW_UPDATES or not scores:
            return []
        if config.env.is_none:
            overfitting = (
                f"the best policy dates from update {best.updates:,} of {updates:,}, and the held-out episodes show "
                f"all later ones to be worse. The run has overfitted its {logged.steps:,} steps: more logs would help, "
                "and more updates would not"
            )
            return [overfitting] * (best.updates < _EARLY_SHARE * updates and not config.init_from)
        if (score := _score_in(scores)).high >= logged.mean_return or not self._scores_returns:
            return []
        seed, policy = derive_seed(config.seed, Stream.SCORING), Snapshot(last.counters, last.weights)
        chance = yield EvaluationRequest(policy, seed, config.evaluation.episodes, at_random=True)
        if not chance or score.high >= chance.mean + _SHARE_OF_THE_LOGS * (logged.mean_return - chance.mean):
            return []
        return [
            f"the policy scores {score.mean:.4g}, well below the {logged.mean_return:.4g} of the logged episodes, and "
            f"a random policy has {chance.mean:.4g}. Check that the environment has the logs' observations, in the "
            "same order and units, and their rewards and lengths. If it has, try more logs or a higher stop.updates"
        ]

    def _signs_beside_chance(self, score: Score, chance: Evaluation, counters: Counters, lags: bool) -> Iterator[str]:
        """Compare the score with a random policy's evaluation, `chance`, and yield any warnings.

        `lags` means that the score comes from a held-out environment, and is far below the training returns.
        """
        gain, spread = score.mean - chance.mean, statistics.pstdev(chance.returns)
        noise = math.hypot((score.high - score.low) / 2, 2 * spread / math.sqrt(len(chance.returns)))  # of the gain
        if lags:
            training = statistics.fmean(self._recent)
            # Held-out tasks may just be harder, and then a random policy scores less on them too.
            if gain <= max(noise, (training - statistics.fmean(self._first or [training])) / 2):
                yield (
                    f"the held-out score is {score.mean:.4g}, far below the {training:.4g} of training, and a random "
                    f"policy has {chance.mean:.4g} there. The policy may have overfitted: train on more varied "
                    "episodes, or check that evaluation.env changes only what you meant it to"
                )
        elif gain <= 0 or gain <= noise <= spread:  # with more noise than that, a real gain could go unseen
            compared = f"its score is {score.mean:.4g}, and a random policy's is {chance.mean:.4g}"
            if counters.updates < _FEW_UPDATES:
                yield self._too_few_updates(counters, f": {compared}")
            else:
                yield f"the run has not clearly beaten random play: {compared}. See docs/not_learning.md"

    def _too_few_updates(self, counters: Counters, evidence: str = "") -> str:
        replay, cure = self._config.replay, "a smaller algorithm.batch_size"
        if replay.enabled:
            is_warm = counters.kept_steps > 2 * replay.learning_starts
            cure = "a higher replay.samples_per_insert" if is_warm else "a lower replay.learning_starts"
            cure += ", as in experiment=few_steps"
        return (
            f"the run made only {counters.updates:,} updates in {counters.env_steps:,} env steps, too few to have "
            f"learnt much{evidence}. Try a larger budget, or {cure}"
        )

    @property
    def _scores_returns(self) -> bool:
        """Whether the best policy is the one with the highest return, in episodes like those of training."""
        # A run with rivals is excluded, because it trains against different opponents than it is scored against.
        evaluation = self._config.evaluation
        return (evaluation.metric, evaluation.mode) == ("return", "max") and not self._config.env.has_rivals

    def _is_far_below_training(self, score: float) -> bool:
        if len(self._recent) < _FEWEST_EPISODES:
            return False
        training = statistics.fmean(self._recent)
        return score < training - max(statistics.pstdev(self._recent), abs(training) / 4)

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
            if is_zero_sum or config.init_from:  # a policy from `init_from` may have solved the task already
                return
            yield (
                "no reward",
                (
                    f"no reward has told one episode from another: all have returned {min(self._returns):g}. "
                    f"Try {explore}, more steps, or a reward for progress"
                ),
            )
            return
        if len(self._recent) < _FEWEST_EPISODES or not self._scores_returns:
            return
        is_solved = config.stop.eval_return is not None and best >= config.stop.eval_return
        if not (config.evaluation.env or config.evaluation.stochastic) and self._is_far_below_training(best):
            training = statistics.fmean(self._recent)
            cure = "evaluation.stochastic=true" if is_on_policy else "evaluation.epsilon=0.05, or algorithm=r2d2"
            yield (
                "greedy",
                (
                    f"the greedy policy scores at most {best:.4g}, and the exploring one {training:.4g}. "
                    f"It may be stuck in a loop: try {cure}"
                ),
            )
        elif best <= self._standstill_score and not is_solved:
            yield (
                "standstill",
                (
                    f"the policy has learnt only to avoid a penalty, and scores {best:.4g}. If there is also a goal to "
                    "reach, try algorithm=apex_dqn, more steps, or a reward for progress"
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
        """Return the highest score that an untrained policy could plausibly get, from the run's first episodes."""
        if len(self._first) < _FEWEST_EPISODES:
            return -math.inf
        return statistics.fmean(self._first) + statistics.pstdev(self._first)


def _score_in(row: metrics.Row) -> Score:
    mean, low, high, episodes = (row[name] or 0 for name in metrics.SCORES)
    return Score(mean, low, high, int(episodes))
