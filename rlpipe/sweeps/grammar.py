"""Reads a command line in Hydra's sweep grammar."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, Quote, QuotedString, RangeSweep, Transformer
from hydra.errors import HydraException

from rlpipe.config.compose import compose, is_sweep_setting, key_of, make_loader, sweeper_params
from rlpipe.spec.config import EvaluationConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.section import parse
from rlpipe.spec.variables import resolved
from rlpipe.sweeps import space
from rlpipe.sweeps.config import SCORE, SweepConfig
from rlpipe.sweeps.record import Sweep
from rlpipe.sweeps.space import Axis, Choices, Interval, Point

_MOST_TRIALS = 10_000
_MOST_VALUES = 100_000


def read(overrides: Sequence[str], config_dir: str | None = None, config_name: str | None = None) -> Sweep:
    """Build the sweep that the overrides describe. It has no trials yet."""
    parser = OverridesParser.create(make_loader(config_dir))
    fixed, axes = _split(overrides, parser)
    first = space.probes(axes)[0]
    given = {key_of(override) for override in overrides}
    params = sweeper_params([*fixed, *space.overrides_of(first)], config_dir, config_name)
    from_recipe, recipes_axes = _split([param for param in params if key_of(param) not in given], parser)
    fixed, axes = from_recipe + fixed, recipes_axes + axes

    seeds = next((axis for axis in axes if key_of(axis.key) == "seed"), None)
    if isinstance(seeds, Interval):
        raise ConfigError(
            "seed cannot be an interval, since a sweep averages over seeds and does not search them.\n"
            "List them: seed=0,1,2."
        )
    config, evaluation_metric, clock = _sweep_config(fixed, space.probes(axes)[0], config_dir, config_name)
    sweep = Sweep(
        config=config,
        evaluation_metric=evaluation_metric,
        clock=clock,
        work_dir=str(Path.cwd()),
        config_dir=config_dir,
        config_name=config_name,
        overrides=fixed,
        axes=[axis for axis in axes if axis is not seeds],
        seeds=seeds.values if seeds else [],
    )
    _check(sweep)
    return sweep


def amend(sweep: Sweep, overrides: Sequence[str]) -> None:
    """Apply the overrides that were given to `rlpipe resume` to a saved sweep."""
    keys = {key_of(override) for override in overrides}
    first = sweep.points()[0]
    if settled := keys & {"run_dir", *map(key_of, first)}:
        raise ConfigError(
            f"{min(settled)} differs between this sweep's trials, so it cannot change.\nStart a new sweep."
        )
    if _split(overrides, OverridesParser.create(make_loader(None)))[1]:
        raise ConfigError("a resume cannot add values to a sweep.\nGive each key one value, or start a new sweep.")
    sweep.resume_overrides = [*(old for old in sweep.resume_overrides if key_of(old) not in keys), *overrides]
    if any(map(is_sweep_setting, overrides)):
        before, size = sweep.config, sweep.num_trials
        sweep.config, _, _ = _sweep_config(sweep.overrides_at({}), first, sweep.recipes, sweep.config_name)
        searches = {before.search, sweep.config.search}
        if "pbt" in searches and (len(searches) > 1 or sweep.num_trials != size):
            raise ConfigError(
                "a resume cannot change a population's size, or switch a sweep to or from pbt.\nStart a new sweep."
            )
        _check(sweep)


@contextlib.contextmanager
def naming(point: Point) -> Iterator[None]:
    """Prefix any ConfigError that the block raises with the point of the sweep that caused it."""
    try:
        yield
    except ConfigError as error:
        if not point:
            raise
        raise ConfigError(f"at {' '.join(map(space.shown_override, space.overrides_of(point)))}: {error}") from error


def _sweep_config(
    fixed: list[str], point: Point, config_dir: str | None, config_name: str | None
) -> tuple[SweepConfig, str, str]:
    """The sweep's own settings, and the trials' `evaluation.metric` and `Experiment.clock`."""
    with naming(point):
        values, _ = compose([*fixed, *space.overrides_of(point)], config_dir, config_name)
        values = resolved(values, only=["sweep", "evaluation"])
        evaluation = parse(EvaluationConfig, values.get("evaluation"), "evaluation")
    if not isinstance(settings := values.get("sweep"), dict):
        raise ConfigError("the config has no sweep group.\nAdd `- sweep: grid` to its defaults.")
    if settings.get("mode") == "auto":
        settings["mode"] = evaluation.mode if settings.get("metric") == SCORE else "max"
    clock = "updates" if values.get("data", {}).get("path") else "env_steps"
    return parse(SweepConfig, settings, "sweep"), evaluation.metric, clock


def _check(sweep: Sweep) -> None:
    for axis in sweep.axes:
        if key_of(axis.key) == "evaluation.mode" and sweep.config.metric == SCORE:
            raise ConfigError("evaluation.mode says which scores are good, so it cannot vary.\nGive it one value.")
        if isinstance(axis, Interval) and sweep.config.search == "grid":
            raise ConfigError(
                f"{axis.key} is an interval, and a grid needs values.\nList them, or add sweep=random, optuna or asha."
            )
    if sweep.config.search == "pbt":
        _check_population(sweep)
    if sweep.num_trials > _MOST_TRIALS:
        raise ConfigError(
            f"this sweep has {sweep.num_trials:,} trials, and the most is {_MOST_TRIALS:,}.\n"
            "Sample some of them: sweep=random sweep.num_samples=100."
        )


def _check_population(sweep: Sweep) -> None:
    if sweep.num_settings < 2:
        raise ConfigError(
            "sweep=pbt needs members with at least two different settings, and this population has one.\n"
            "List values, as in algorithm.lr=1e-4,1e-3, or give an interval and sweep.num_samples of 2 or more."
        )
    if sweep.config.early_stopping:
        raise ConfigError(
            "sweep=pbt replaces weak members, so it cannot also stop them early.\nUse sweep.early_stopping=false."
        )
    for key in (key_of(axis.key) for axis in sweep.axes):
        if "." not in key or key.startswith(("stop.", "evaluation.")) or key.endswith(("._target_", ".id", ".game")):
            raise ConfigError(
                f"a population's members take each other's weights and are ranked together, so they share {key}.\n"
                "Give it one value, or use another sweep."
            )


def _split(overrides: Sequence[str], parser: OverridesParser) -> tuple[list[str], list[Axis]]:
    """Split the overrides into those with one value and the swept axes. If a key repeats, its last override wins."""
    fixed: list[str] = []
    axes: dict[str, Axis] = {}
    for override in overrides:
        key = key_of(override)
        if re.match(r"hydra[./](sweep|sweeper|launcher)\b(?!\.params)", key):
            raise ConfigError(f"{key} has no effect, since Ray Tune runs the sweep.\nUse run_dir, sweep or cluster.")
        axes.pop(key, None)
        if axis := _axis(override, parser):
            if is_sweep_setting(override):
                raise ConfigError(f"{key} configures the sweep itself, so it cannot vary.\nGive it one value.")
            axes[key] = axis
            fixed = [earlier for earlier in fixed if key_of(earlier) != key]
        else:
            fixed.append(override)
    return fixed, list(axes.values())


def _axis(override: str, parser: OverridesParser) -> Axis | None:
    key, _, value = override.partition("=")
    if not value or key == "run_dir" or (key == "init_from" and Path(value).exists()):
        return None  # a folder's name may hold commas
    shown = space.shown_override(override)
    try:
        parsed = parser.parse_overrides([override])[0]
        if not parsed.is_sweep_override():
            return None
        if isinstance(sweep := parsed.value(), IntervalSweep):
            return _interval(key, sweep, shown)
        values = _values(parsed, shown, parser)
    except (HydraException, ValueError, ArithmeticError) as error:
        if "," not in value and not re.match(r"\w+\(", value):
            return None  # plain text that Hydra's grammar rejects; `compose` will quote it
        raise ConfigError(
            f"cannot read {shown}.\nWrite it like a,b or range(0,9,3) or glob(*) or tag(log,interval(1e-4,1e-2))."
        ) from error
    if not values:
        hint = (
            "A range stops before its second number." if parsed.is_range_sweep() else "It must match a group's choices."
        )
        raise ConfigError(f"{shown} gives no values.\n{hint}")
    if len(set(values)) < len(values):
        raise ConfigError(f"{shown} repeats a value.\nTo repeat a setting, sweep over seeds: seed=0,1,2.")
    return Choices(key=key, values=values, ordered=isinstance(sweep, RangeSweep) and not sweep.shuffle)


def _values(parsed: Override, shown: str, parser: OverridesParser) -> list[str]:
    sweep: Any = parsed.value()
    if not isinstance(sweep, RangeSweep):
        return [_as_written(value, parser) for value in parsed.sweep_iterator()]
    assert sweep.start is not None and sweep.stop is not None
    # Check the count before listing the values, since Hydra builds the whole list in order to shuffle it.
    if (sweep.stop - sweep.start) / sweep.step > _MOST_VALUES:
        raise ConfigError(
            f"{shown} gives more than {_MOST_VALUES:,} values.\nGive it a step, or use int(interval(A,B))."
        )
    values = list(parsed.sweep_string_iterator())
    if "log" in sweep.tags:
        raise ConfigError(f"{shown}: only an interval has a log scale.\nWrite tag(log,int(interval(A,B))).")
    if isinstance(sweep.range(), range):
        return values
    # Float sums drift: 0.1 added three times is not 0.3, and 0.3 added three times falls short of a stop of 0.9. So we
    # round each value, and drop one that rounds to the stop.
    decimals = 9 - math.floor(math.log10(abs(sweep.step)))
    rounded = (round(float(value), decimals) + 0.0 for value in values)
    return [repr(value) for value in rounded if value != sweep.stop]


def _as_written(value: Any, parser: OverridesParser) -> str:
    """The value as text in Hydra's grammar, quoted if necessary.

    Hydra's `choice` drops the quotes of its arguments, and without them a string such as '007' would become a number.
    """
    text = Transformer.str(value)
    if not isinstance(value, str):
        return text
    for form in [value] * ("${" in value) + [text]:  # Hydra would escape an interpolation's braces
        with contextlib.suppress(HydraException):
            if parser.parse_overrides([f"key={form}"])[0].value() == value:
                return form
    return QuotedString(value, Quote.single).with_quotes()


def _interval(key: str, sweep: IntervalSweep, shown: str) -> Interval:
    low, high = sweep.start, sweep.end
    assert low is not None and high is not None
    if unknown := sweep.tags - {"log"}:
        raise ConfigError(f"{shown} has the unknown tag {min(unknown)}.\nThe only tag is log.")
    if not 0 < high - low < math.inf:
        raise ConfigError(f"{shown} is empty or endless.\nGive two finite bounds, the lower one first.")
    if sweep.tags and low <= 0:
        raise ConfigError(f"{shown} has a log scale that reaches {low:g}.\nUse bounds above 0.")
    return Interval(key=key, low=low, high=high, log=bool(sweep.tags), integer=isinstance(low, int))
