"""Early stopping with Tune's ASHA. Each value of the metric is reported at the env step where it was measured."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rlpipe.runtime.reporter import without_policy
from rlpipe.spec import metrics
from rlpipe.sweeps.config import SweepConfig
from rlpipe.sweeps.rows import NewRows

_NO_LIMIT = 10**15  # ASHA needs no budget, since each trial's own `stop` settings end it


class EarlyStopping:
    """Identifies each trial by its folder, since Tune's trial ids do not survive a resume."""

    def __init__(self, config: SweepConfig, grace_env_steps: int) -> None:
        from ray.tune.schedulers import ASHAScheduler

        if config.metric == metrics.EVAL_RETURN:  # in runs of earlier releases, metrics.jsonl omits some evaluations
            self._file, self._steps, self._score = "evaluations.jsonl", "env_steps", "mean"
        else:
            self._file, self._score = "metrics.jsonl", config.metric
            is_evaluated = without_policy(config.metric).startswith("evaluation/")
            self._steps = metrics.EVAL_STEPS if is_evaluated else metrics.SAMPLED
        self._asha: Any = ASHAScheduler(
            "env_steps", "score", config.mode, _NO_LIMIT, grace_env_steps, config.reduction_factor, 1, False
        )
        self._fed_until: dict[Path, float] = {}
        self._rows: dict[Path, NewRows] = {}

    def recall(self, folder: Path) -> None:
        """Give ASHA the values that a trial logged before the sweep was resumed."""
        while self.should_stop(folder, {}):
            pass  # ignore the decision, which was made at the time, and read on to the later values

    def should_stop(self, folder: Path, row: Mapping[str, float | None]) -> bool:
        """Whether ASHA stops the trial. `row` is the trial's newest row of metrics.

        The earlier rows are read from the trial's file too, since one of them may be the first that is past a rung.
        """
        trial = SimpleNamespace(trial_id=str(folder))
        if folder not in self._fed_until:
            self._asha.on_trial_add(None, trial)
            self._fed_until[folder], self._rows[folder] = -1, NewRows(folder / self._file)
        for one in itertools.chain(self._rows[folder], [row]):
            env_steps, score = one.get(self._steps), one.get(self._score)
            if env_steps == 0 and self._steps != metrics.EVAL_STEPS:  # a run from a dataset counts updates
                env_steps = one.get("updates") or metrics.step_of(one)
            if env_steps is not None and score is not None and env_steps > self._fed_until[folder]:
                self._fed_until[folder] = env_steps
                if self._asha.on_trial_result(None, trial, {"env_steps": env_steps, "score": score}) == self._asha.STOP:
                    return True
        return False
