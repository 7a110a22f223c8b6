"""The schema of the `sweep` group. Defaults live in conf/sweep/, meanings in docs/sweeps.md."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rlpipe.spec.config import Count, Section, Whole

SCORE = "score"  # as `sweep.metric`: the score in each trial's summary.json


def _auto_is_none(value: Any) -> Any:
    return None if value == "auto" else value


CountOrAuto = Annotated[Count | None, BeforeValidator(_auto_is_none)]


class SweepConfig(Section):
    search: Literal["grid", "random", "optuna", "pbt"]
    metric: str
    mode: Literal["max", "min"]
    num_samples: Count
    max_concurrent: CountOrAuto
    seed: Whole
    early_stopping: bool
    grace_env_steps: CountOrAuto
    reduction_factor: Annotated[float, Field(ge=1.1)]
    interval_env_steps: CountOrAuto = None

    @property
    def sign(self) -> int:
        """Times the metric, higher is better."""
        return 1 if self.mode == "max" else -1
