"""Starts actors in a trial's bundles, which are in the order of `resources.reservations`."""

from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlpipe.spec.resources import Bundle


def seat(place: int, otherwise: Bundle) -> tuple[Bundle, Any]:
    """Return the trial's bundle at index `place`, and the scheduling strategy that puts an actor there.

    If there is no such bundle, return `otherwise` and Ray's default strategy, which may choose any node.
    """
    group = ray.util.get_current_placement_group()
    if group is None or place >= group.bundle_count:
        return otherwise, "DEFAULT"
    return group.bundle_specs[place], PlacementGroupSchedulingStrategy(group, place)


def spawn(kind: type, place: int, otherwise: Bundle | None = None, cpu_share: float = 1, gpu_share: float = 1) -> Any:
    bundle, strategy = seat(place, otherwise or {})
    cpus, gpus = cpu_share * bundle.get("CPU", 0), gpu_share * bundle.get("GPU", 0)
    return ray.remote(kind).options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=strategy).remote()
