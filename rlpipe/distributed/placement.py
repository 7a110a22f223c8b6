"""What a trial reserves, and starting actors in those reservations."""

import math
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlpipe.core.config import ClusterConfig

Bundle = dict[str, float]
_TOKEN_BYTES = 2**20  # a bundle must hold something


def reservations(cluster: ClusterConfig, share: int = 1) -> list[Bundle]:
    """For the trial, each learner, the evaluator and the runners, with `share` trials side by side.

    One machine shares out its CPUs, however few. On a cluster, runners stay outside so that they can come and go;
    but in a sweep each trial holds its minimum, or the trials' learners could leave no room for any.
    """
    gpus_per_learner, gpus_per_runner = cluster.num_gpus_per_learner, cluster.num_gpus_per_env_runner
    if cluster.address:
        learner = _bundle(cluster.cpus_per_learner, gpus_per_learner)
        runners = [runner_bundle(cluster)] * (cluster.runners_to_start if share > 1 else 0)
        return [{"memory": _TOKEN_BYTES}, *[learner] * cluster.num_learners, _bundle(1), *runners]
    processes = 1 if cluster.runtime == "inline" else cluster.num_processes
    cpu = min(1.0, math.floor(1000 * ray.cluster_resources().get("CPU", 0) / (processes * share)) / 1000)
    if cluster.runtime == "inline":
        return [_bundle(cpu, gpus_per_learner or gpus_per_runner)]
    learners = [_bundle(cpu, gpus_per_learner)] * cluster.num_learners
    return [_bundle(cpu), *learners, _bundle(cpu), *[_bundle(cpu, gpus_per_runner)] * cluster.num_env_runners]


def runner_bundle(cluster: ClusterConfig) -> Bundle:
    return _bundle(1, cluster.num_gpus_per_env_runner)


def spawn(kind: type, place: int, otherwise: Bundle | None = None, cpu_share: float = 1, gpu_share: float = 1) -> Any:
    """An actor in the trial's bundle number `place`. Past the last bundle, anywhere that has `otherwise` free."""
    group = ray.util.get_current_placement_group()
    strategy: Any = "DEFAULT"
    bundle = otherwise or {}
    if group is not None and place < len(group.bundle_specs):
        bundle, strategy = group.bundle_specs[place], PlacementGroupSchedulingStrategy(group, place)
    cpus, gpus = cpu_share * bundle.get("CPU", 0), gpu_share * bundle.get("GPU", 0)
    return ray.remote(kind).options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=strategy).remote()


def _bundle(cpus: float, gpus: float = 0) -> Bundle:
    return {"CPU": cpus, "GPU": gpus} if gpus else {"CPU": cpus}
