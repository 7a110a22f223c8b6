"""Population-based training (Jaderberg et al., 2017).

In a takeover, a weak member copies a strong member's weights, and continues with a perturbed copy of its settings.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import yaml

from rlpipe.spec.schedule import Schedule
from rlpipe.store.lineage import Takeover
from rlpipe.sweeps.record import Sweep, TrialRecord
from rlpipe.sweeps.space import Axis, Interval, Point

_WEAK_SHARE = 0.25
_FACTOR = 2.0  # a perturbation multiplies or divides by this, if the setting is on a log scale or spans a decade
_STEP = 0.2  # any other setting moves by this fraction of its range


def exploit(scores: Mapping[str, float | None], rng: np.random.Generator) -> Iterator[tuple[str, str]]:
    """Yield each weak member with a strong member that it should copy.

    Higher scores are better. A member without a score is always weak.
    """
    scored = {name: score for name, score in scores.items() if score is not None}
    ranked, count = sorted(scored, key=scored.__getitem__, reverse=True), max(1, int(_WEAK_SHARE * len(scores)))
    strong = ranked[:count]
    for name in [name for name in [*ranked[::-1][:count], *sorted(scores.keys() - scored)] if name not in strong]:
        if better := [other for other in strong if scored[other] > scored.get(name, -math.inf)]:
            yield name, better[rng.integers(len(better))]


def explore(axis: Axis, value: str, is_allowed: Callable[[float], bool], rng: np.random.Generator) -> str:
    """Perturb `value` by one step up or down.

    The result stays within an interval's bounds. It may leave the range of listed values, which are only starting
    points.
    """
    if isinstance(axis, Interval):
        low, high, is_log = axis.low, axis.high, axis.log
    else:
        low, high = min(map(float, axis.values)), max(map(float, axis.values))
        is_log = 0 < 9.99 * low < high
    for sign in rng.permutation([-1, 1]).tolist():
        moved = float(value) * _FACTOR**sign if is_log else float(value) + sign * _STEP * (high - low)
        moved = float(f"{moved:.6g}")
        moved = min(max(moved, low), high) if isinstance(axis, Interval) else moved
        if moved != float(value) and is_allowed(moved):
            return repr(moved)
    return value


def lineage(sweep: Sweep, member: TrialRecord) -> tuple[TrialRecord, list[Takeover]]:
    """Trace a member's weights back: return the member that they began in, and their takeovers, oldest first."""
    members, steps, before = {trial.name: trial for trial in sweep.trials}, list[Takeover](), math.inf
    while earlier := [takeover for takeover in member.takeovers if takeover.env_steps < before]:
        steps.insert(0, earlier[-1])
        member, before = members[earlier[-1].source], earlier[-1].env_steps
    return member, steps


def as_of(member: TrialRecord, env_steps: int) -> TrialRecord:
    """The member's record as it was at `env_steps`, without the takeovers that came later."""
    before = [one for one in member.takeovers if max(one.env_steps, one.own_env_steps) < env_steps]
    return member.model_copy(update={"takeovers": before})


def as_schedules(sweep: Sweep, member: TrialRecord, lr_factor: Any = 1) -> Point:
    """The settings that let a single run repeat the history of this member's weights.

    Each perturbed key becomes a schedule. The other keys, and the seed, are those of the member in which the weights
    began.
    """
    founder, takeovers = lineage(sweep, member)
    point = dict(founder.point)
    for key in sweep.rounds.perturbed if sweep.rounds else ():
        points = [(0, float(point[key]))]
        for takeover in takeovers:
            if (value := float(takeover.setting[key])) != points[-1][1]:
                points += [(takeover.env_steps, points[-1][1]), (takeover.env_steps + 1, value)]
        point[key] = json.dumps(points, separators=(",", ":"))
    keys = {key.lstrip("+"): key for key in point}
    if sweep.rounds and (key := keys.get("algorithm.lr", "")) in sweep.rounds.perturbed:
        # A schedule for `lr` replaces `lr_factor`, so we multiply the factor into the schedule.
        factor = yaml.safe_load(point[keys["algorithm.lr_factor"]]) if "algorithm.lr_factor" in keys else lr_factor
        both = Schedule.of(json.loads(point[key])), Schedule.of(factor if isinstance(factor, list) else [[0, factor]])
        steps = sorted({int(step) for schedule in both for step in schedule.steps})
        product = [(step, float(f"{both[0].at(step) * both[1].at(step):.9g}")) for step in steps]
        point[key] = json.dumps(product, separators=(",", ":"))
    return point
