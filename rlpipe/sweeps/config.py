"""The schema of the `sweep` group. Defaults live in conf/sweep/."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rlpipe.spec.section import Count, Section, Whole

SCORE = "score"  # the value of `sweep.metric` that ranks trials by the score in their summary.json


def _auto_is_none(value: Any) -> Any:
    return None if value == "auto" else value


CountOrAuto = Annotated[Count | None, BeforeValidator(_auto_is_none)]


class SweepConfig(Section):
    """How `rlpipe -m` chooses, stops and ranks its trials. See docs/sweeps.md.

    Attributes:
        search: How the settings to try are chosen. `sweep=asha sweep.search=optuna` combines Optuna with early
            stopping. See docs/sweeps.md#searches.
        metric: What ranks the trials. `score` is the score of each trial's best policy. Any other name means the last
            value of that metric, which every swept algorithm must log. Examples are `evaluation/episode_return_mean`,
            `env_runners/info/KEY` and `policies/prey/score/mean`.
        mode: Whether a higher or a lower `sweep.metric` is better. `auto` follows `evaluation.mode` if the metric is
            `score`, and is `max` for any other metric.
        num_samples: The number of settings to try. Each setting runs on every seed. A grid search ignores this key. In
            population-based training it is the number of members, if any swept key is an interval.
        max_concurrent: The most trials that run at once. `auto` is as many as the cores and the memory allow.
        seed: The seed of the search algorithm. It does not affect the trials' own seeds.
        early_stopping: Whether ASHA stops the trials that fall behind.
        grace_env_steps: The env steps at which early stopping first compares trials. `auto` is a ninth of the
            `stop.env_steps` that the sweep began with.
        reduction_factor: At each comparison, early stopping keeps one trial in this many. Each comparison comes at this
            multiple of the previous one's env steps.
        interval_env_steps: The env steps in a round of population-based training. `auto` and `null` are a tenth of
            `stop.env_steps`. See docs/sweeps.md#population-based-training.
    """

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
        """The factor to multiply the metric by, so that a higher value is always better."""
        return 1 if self.mode == "max" else -1
