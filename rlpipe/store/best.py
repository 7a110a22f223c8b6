"""A run's best policy and its file, which outlast a resume. The judge decides when another policy replaces it."""

import math
from collections.abc import Callable
from typing import Any

from rlpipe.spec.config import EnvConfig, EvaluationConfig, Experiment, parse
from rlpipe.spec.job import Job
from rlpipe.spec.results import Results
from rlpipe.store.checkpoints import CheckpointWriter, DamagedError, read_checkpoint

_NO_PART_OF_THE_TASK = {"max_restarts", "info_keys", "final_info_keys", "threaded", "pool_size", "pool_share"}


class Best:
    def __init__(self, job: Job, checkpoints: CheckpointWriter) -> None:
        self._config, self._checkpoints = job.config, checkpoints
        self.results: Results | None = None  # one from before a resume has no episodes, until it plays again
        self.elo: float | None = None
        self.is_ranked_anew = False  # since a resume has changed the task, and until the next evaluation is recorded
        self.has_same_metric = True  # as before a resume
        self._earlier_mean = -math.inf
        self._saved_mean: float | None = None  # the one in its file

    @property
    def mean(self) -> float:
        """The mean return of all episodes that it has played to be chosen."""
        return float(self.results.returns.mean()) if self.results and self.results.episodes else self._earlier_mean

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
        self.results, self.elo = Results(saved.snapshot), saved.elo
        before, now = parse(EvaluationConfig, saved.config["evaluation"]), self._config.evaluation
        self.has_same_metric = (before.metric, before.mode) == (now.metric, now.mode)
        self._earlier_mean = self._saved_mean = -math.inf if saved.mean is None else saved.mean

    def replace(self, results: Results, elo: float | None) -> None:
        self.results, self.elo, self._saved_mean = results, elo, None

    def save(self) -> None:
        """Write the file if the policy or its mean is new, or if the file has gone."""
        if self.results and not (self._saved_mean == self.mean and self._checkpoints.best_path.exists()):
            self._checkpoints.save_best(self.results.snapshot, self.mean, self.elo)
            self._saved_mean = self.mean


def is_same_task(saved: dict[str, Any], config: Experiment) -> bool:
    """Whether the returns and ratings that were measured under the `saved` config still hold under this one."""
    return _task(saved) == _task(config.plain())


def _task(config: dict[str, Any]) -> list[Any]:
    """All that makes one policy's score comparable with another's."""
    evaluation = parse(EvaluationConfig, config["evaluation"])
    env = evaluation.env_like(parse(EnvConfig, config["env"]))
    played = env.model_dump(mode="json", exclude=_NO_PART_OF_THE_TASK)
    return [played, evaluation.epsilon, evaluation.stochastic, evaluation.max_episode_steps, evaluation.opponent]
