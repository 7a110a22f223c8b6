"""Picks the next setting to try. It keeps no state, so a resumed sweep searches as if it had never stopped."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlpipe.sweeps import space
from rlpipe.sweeps.record import Sweep
from rlpipe.sweeps.space import Axis, Choices, Point

_TPE_ASKS = 5  # how often TPE is asked for an untried setting, before we sample at random
_ASKS = 100


@dataclass(frozen=True)
class Tried:
    setting: Point
    score: float | None  # the mean over seeds; None while the trials run, or if one of them failed
    running: bool = False


def next_setting(sweep: Sweep, tried: Sequence[Tried]) -> Point | None:
    """A setting that is not among `tried`, or None once the sweep has tried enough settings."""
    if len(tried) >= sweep.num_settings:
        return None
    seen = {tuple(one.setting.values()) for one in tried}
    if not sweep.tries_all and sweep.axes:
        for attempt in range(_ASKS):
            setting = _ask(sweep, tried, attempt)
            if tuple(setting.values()) not in seen:
                return setting
        if space.size(sweep.axes) == np.inf:
            return None  # the interval is so narrow that all of its rounded values have been tried
    return next(point for point in space.grid(sweep.axes) if tuple(point.values()) not in seen)


def _ask(sweep: Sweep, tried: Sequence[Tried], attempt: int) -> Point:
    import optuna
    from optuna.trial import TrialState, create_trial

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    config = sweep.config
    seed = int(np.random.SeedSequence([config.seed, len(tried), attempt]).generate_state(1)[0])
    distributions = {axis.key: _distribution(axis) for axis in sweep.axes}
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        if config.search != "optuna" or attempt >= _TPE_ASKS:
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        else:
            # The constant liar keeps TPE away from the settings that are still running.
            startup = min(10, max(2, config.num_samples // 4))
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup, constant_liar=True)
            study = optuna.create_study(sampler=sampler, direction="maximize" if config.mode == "max" else "minimize")
            for one in tried:
                # A failed trial is reported as pruned, because TPE ranks pruned trials last but ignores failed ones.
                ended = TrialState.PRUNED if one.score is None else TrialState.COMPLETE
                params = {axis.key: _encode(axis, one.setting[axis.key]) for axis in sweep.axes}
                state = TrialState.RUNNING if one.running else ended
                study.add_trial(create_trial(state=state, value=one.score, params=params, distributions=distributions))
        params = study.ask(distributions).params
    return {
        axis.key: axis.values[int(params[axis.key])] if isinstance(axis, Choices) else axis.text(params[axis.key])
        for axis in sweep.axes
    }


def _distribution(axis: Axis) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if isinstance(axis, Choices):
        count = len(axis.values)
        return IntDistribution(0, count - 1) if axis.ordered else CategoricalDistribution(range(count))
    if axis.integer:
        return IntDistribution(int(axis.low), int(axis.high), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)


def _encode(axis: Axis, value: str) -> float:
    if isinstance(axis, Choices):
        return axis.values.index(value)
    return int(value) if axis.integer else float(value)
