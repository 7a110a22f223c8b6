"""Keeps a run's best policy and its file across resumes. The judge decides when another policy replaces it."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from rlpipe.spec.config import EvaluationConfig, Experiment
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import of_all, of_policy
from rlpipe.spec.reports import Counters, Snapshot
from rlpipe.spec.results import Results
from rlpipe.spec.section import parse
from rlpipe.store.checkpoints import CheckpointWriter, DamagedError, read_checkpoint

_NO_PART_OF_THE_TASK = {
    "max_restarts",
    "info_keys",
    "final_info_keys",
    "threaded",
    "pool_size",
    "pool_share",
    "max_copies",
    "max_agents",
}


class Champion:
    """The best weights so far for one side. A side is the policies that play in the same team."""

    def __init__(self, side: tuple[str, ...]) -> None:
        self.side = side
        self.results: Results | None = None  # after a resume, it has no episodes until the policy plays again
        self.elo: float | None = None
        self.earlier_mean = -math.inf  # its last known mean, which is used until it has played again
        self.is_saved = False

    @property
    def mean(self) -> float:
        """The mean return over all episodes that it has played in evaluations and comparisons."""
        return float(self.results.returns.mean()) if self.results and self.results.episodes else self.earlier_mean

    def replace(self, results: Results, elo: float | None) -> None:
        self.results, self.elo, self.is_saved = results, elo, False


class Best:
    def __init__(self, job: Job, checkpoints: CheckpointWriter) -> None:
        self._config, self._checkpoints = job.config, checkpoints
        self.champions = [Champion(side) for side in job.lineup.sides]
        self.is_ranked_anew = False  # true from a resume that changed the task until the next recorded evaluation
        self.has_same_metric = True  # false if a resume has changed `evaluation.metric` or `evaluation.mode`
        self._saved_mean: float | None = None  # the mean that is stored in best.safetensors

    @property
    def exists(self) -> bool:
        return all(champion.results for champion in self.champions)

    @property
    def mean(self) -> float:
        return sum(champion.mean for champion in self.champions) / len(self.champions)

    @property
    def counters(self) -> Counters:
        """The run's counters when the best policy was taken. With several sides, the newest of their counters."""
        taken = (champion.results.snapshot.counters for champion in self.champions if champion.results)
        return max(taken, key=lambda counters: counters.steps, default=Counters())

    def take_over(self, warn: Callable[[str], None]) -> None:
        """On resume, keep the saved best policy unless the environment or the way of playing it has changed."""
        if not (path := self._checkpoints.best_path).exists():
            return
        try:
            saved = read_checkpoint(path)
        except DamagedError as error:
            warn(f"{str(error).splitlines()[0]} The next evaluation replaces it.")
            return
        if not is_same_task(saved.config, self._config):
            self.is_ranked_anew = True
            step = self._checkpoints.retire_best(saved.snapshot)
            warn(f"the task has changed, so policies are ranked anew. The best one so far is kept as checkpoint {step}")
            return
        self._saved_mean = -math.inf if saved.mean is None else saved.mean
        means = {policy: side["mean"] for side in saved.sides for policy in side["policies"]}
        for champion in self.champions:
            first = champion.side[0]
            champion.replace(Results(Snapshot(saved.counters_of(first), saved.snapshot.weights)), saved.elo)
            champion.earlier_mean, champion.is_saved = means.get(first, self._saved_mean), True
        before, now = parse(EvaluationConfig, saved.config["evaluation"]), self._config.evaluation
        self.has_same_metric = (before.metric, before.mode) == (now.metric, now.mode)

    def save(self) -> None:
        """Write best.safetensors if a best policy or its mean has changed, or if the file is missing."""
        is_saved = all(champion.is_saved for champion in self.champions) and self._saved_mean == self.mean
        if not self.exists or (is_saved and self._checkpoints.best_path.exists()):
            return
        chosen = {champion: champion.results.snapshot for champion in self.champions if champion.results}
        weights = of_all({name: of_policy(name, own.weights) for each, own in chosen.items() for name in each.side})
        sides = [{"policies": c.side, "mean": c.mean, "counters": asdict(own.counters)} for c, own in chosen.items()]
        self._checkpoints.save_best(
            Snapshot(self.counters, weights), self.mean, self.champions[0].elo, sides if len(sides) > 1 else ()
        )
        self._saved_mean = self.mean
        for champion in self.champions:
            champion.is_saved = True


def is_same_task(saved: dict[str, Any], config: Experiment) -> bool:
    """Whether the returns and ratings that were measured under the `saved` config still hold under this one."""
    return _task(saved) == _task(config.plain())


def _task(config: dict[str, Any]) -> list[Any]:
    """Return the settings that must be equal for two policies' scores to be comparable."""
    evaluation = parse(EvaluationConfig, config["evaluation"])
    env = evaluation.env_like(parse(EnvConfig, config["env"]))
    played = env.model_dump(mode="json", exclude=_NO_PART_OF_THE_TASK)
    return [played, evaluation.epsilon, evaluation.stochastic, evaluation.max_episode_steps, evaluation.opponent]
