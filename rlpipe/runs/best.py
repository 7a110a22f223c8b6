"""The policy with the highest evaluation, across a run's lives. Under self-play, that is the highest rating."""

import math
from collections.abc import Callable
from typing import Any

from rlpipe.core.config import EnvConfig, EvaluationConfig, parse
from rlpipe.core.job import Job
from rlpipe.core.reports import Snapshot
from rlpipe.runs.checkpoints import CheckpointWriter, DamagedError, read_checkpoint
from rlpipe.runs.folder import RunFolder


class Best:
    def __init__(self, job: Job, checkpoints: CheckpointWriter) -> None:
        self._config, self._checkpoints = job.config, checkpoints
        self.mean = -math.inf
        self._elo: float | None = None
        self._snapshot: Snapshot | None = None
        self._is_saved = False

    def take_over(self, warn: Callable[[str], None]) -> None:
        """An earlier life's stands, if it was scored on the same task."""
        if not (path := self._checkpoints.best_path).exists():
            return
        try:
            saved = read_checkpoint(path)
        except DamagedError as error:
            warn(f"{str(error).splitlines()[0]} The next evaluation replaces it.")
            return
        if _task(saved.config) != _task(self._config.plain()):
            step = self._checkpoints.retire_best(saved.snapshot)
            warn(f"the task has changed, so policies are ranked anew. The best one so far is kept as checkpoint {step}")
            return
        self._snapshot, self._is_saved = saved.snapshot, True
        self._elo = saved.elo
        self.mean = RunFolder(self._config.run_dir).highest_evaluation() if saved.mean is None else saved.mean

    def offer(self, snapshot: Snapshot, mean: float, elo: float | None = None) -> None:
        """The first to reach `stop.eval_return` is kept whatever its rating, since the run ends on its word."""
        is_higher = mean >= self.mean if elo is None or self._elo is None else elo >= self._elo
        if is_higher or ((goal := self._config.stop.eval_return) is not None and self.mean < goal <= mean):
            self.mean, self._elo, self._snapshot, self._is_saved = mean, elo, snapshot, False

    def save(self) -> None:
        """If it is new, or its file has gone."""
        if self._snapshot and not (self._is_saved and self._checkpoints.best_path.exists()):
            self._checkpoints.save_best(self._snapshot, self.mean, self._elo)
            self._is_saved = True


def _task(config: dict[str, Any]) -> list[Any]:
    """All that makes one policy's score comparable with another's."""
    evaluation = parse(EvaluationConfig, config["evaluation"])
    env = evaluation.env_like(parse(EnvConfig, config["env"]))
    played = env.model_dump(mode="json", exclude={"max_restarts", "info_keys", "threaded", "pool_size", "pool_share"})
    return [played, evaluation.epsilon, evaluation.stochastic, evaluation.max_episode_steps, evaluation.opponent]
