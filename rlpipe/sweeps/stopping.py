"""Tune's ASHA, fed with each trial's metric at the env step that it was measured at."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rlpipe.core import metrics
from rlpipe.runs.history import read_rows
from rlpipe.sweeps.config import SweepConfig

_NO_LIMIT = 10**15  # each trial's own `stop` ends it


class EarlyStopping:
    """Trials go by their folders, which outlast the Tune experiment."""

    def __init__(self, config: SweepConfig, grace_env_steps: int) -> None:
        from ray.tune.schedulers import ASHAScheduler

        self._metric = config.metric
        self._asha: Any = ASHAScheduler(
            "env_steps", "score", config.mode, _NO_LIMIT, grace_env_steps, config.reduction_factor, 1, False
        )
        self._fed_until: dict[Path, float] = {}

    def recall(self, folder: Path) -> None:
        """Enter what a trial scored before a resume."""
        for row in [{}] if self._metric == metrics.EVAL_RETURN else read_rows(folder / "metrics.jsonl"):
            while self.should_stop(folder, row):
                pass  # its fate was settled then, and the scores after this one count too

    def should_stop(self, folder: Path, row: Mapping[str, float | None]) -> bool:
        trial = SimpleNamespace(trial_id=str(folder))
        if folder not in self._fed_until:
            self._asha.on_trial_add(None, trial)
            self._fed_until[folder] = -1
        for env_steps, score in self._measurements(folder, row):
            if env_steps is not None and score is not None and env_steps > self._fed_until[folder]:
                self._fed_until[folder] = env_steps
                if self._asha.on_trial_result(None, trial, {"env_steps": env_steps, "score": score}) == self._asha.STOP:
                    return True
        return False

    def _measurements(self, folder: Path, row: Mapping[str, float | None]) -> list[tuple[Any, Any]]:
        if self._metric == metrics.EVAL_RETURN:
            # A row has only the newest evaluation, and a fast trial may have passed a rung several before it.
            return [(one["env_steps"], one.get("mean")) for one in read_rows(folder / "evaluations.jsonl", "env_steps")]
        steps = metrics.EVAL_STEPS if self._metric.startswith("evaluation/") else metrics.SAMPLED
        return [(row.get(steps), row.get(self._metric))]
