"""What a run needs of CPUs, GPUs and memory, and how many runs fit where."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from rlpipe.spec.config import ClusterConfig

Bundle = dict[str, float]  # in Ray's names

# A cluster may offer its GPU nodes' CPUs under this name, which keeps env runners off them. Its head has one as a sign.
LEARNER_CPU = "learner_CPU"
MOST_WORKERS_PER_CORE = 16
_BYTES_PER_PROCESS = 250e6
_RAY_PROCESSES = 3
_USABLE_MEMORY = 0.8
_TOKEN_BYTES = 2**20  # a bundle must hold something


class Worker(NamedTuple):
    gpus: float  # first, so that sorting puts the workers that are hardest to place in front
    cpus: int

    def bundle(self, cpus: float | None = None) -> Bundle:
        return {"CPU": self.cpus if cpus is None else cpus} | ({"GPU": self.gpus} if self.gpus else {})


EVALUATOR = Worker(0, 1)


class Node:
    """The room that is left on a machine. A worker's fraction of a GPU lies on one device."""

    def __init__(self, cpus: float, gpus: int) -> None:
        self.cpus, self.gpus = cpus, [1.0] * gpus

    def take(self, worker: Worker) -> bool:
        device = next((i for i, free in enumerate(self.gpus) if free >= worker.gpus - 1e-9), None)
        if worker.cpus > self.cpus or (worker.gpus and device is None):
            return False
        self.cpus -= worker.cpus
        if device is not None:
            self.gpus[device] -= worker.gpus
        return True


def learner(cluster: ClusterConfig) -> Worker:
    """With its inference server, which has as many threads."""
    threads = cluster.num_threads_per_learner
    return Worker(cluster.num_gpus_per_learner, 2 * threads if cluster.num_inference_servers else threads)


def runner(cluster: ClusterConfig) -> Worker:
    return Worker(cluster.num_gpus_per_env_runner, 1)


def workers(cluster: ClusterConfig) -> list[Worker]:
    """The learners, the evaluator and the env runners, in the order of their bundles."""
    return [*[learner(cluster)] * cluster.num_learners, EVALUATOR, *[runner(cluster)] * cluster.num_env_runners]


def num_processes(cluster: ClusterConfig) -> int:
    """On Ray, with the trial's own."""
    return 1 + len(workers(cluster)) + cluster.num_inference_servers


def num_gpus(cluster: ClusterConfig) -> int:
    """Whole devices. Inline, all workers are in one process, and so on one device."""
    users = [worker for worker in workers(cluster) if worker.gpus]
    if cluster.runtime == "inline":
        return min(1, len(users))
    node = Node(math.inf, len(users))
    for worker in users:
        node.take(worker)
    return sum(free < 1 for free in node.gpus)


def process_bytes(cluster: ClusterConfig) -> float:
    """The memory that a run takes on one machine, apart from its replay."""
    return _BYTES_PER_PROCESS * (num_processes(cluster) + _RAY_PROCESSES if cluster.runtime == "ray" else 1)


def reservations(cluster: ClusterConfig, available: Mapping[str, float], share: int = 1) -> list[Bundle]:
    """The bundles of a trial and its workers, with `share` trials side by side.

    One machine shares out its CPUs, however few. On a cluster, runners stay outside so that they can come and go;
    but in a sweep each trial holds its minimum, or the trials' learners could leave no room for any.
    """
    if cluster.address:
        held = cluster.num_learners + 1 + (cluster.runners_to_start if share > 1 else 0)
        bundles = [worker.bundle() for worker in workers(cluster)[:held]]
        if LEARNER_CPU in available and cluster.num_gpus_per_learner:
            for bundle in bundles[: cluster.num_learners]:
                bundle[LEARNER_CPU] = bundle.pop("CPU")
        return [{"memory": _TOKEN_BYTES}, *bundles]
    processes = 1 if cluster.runtime == "inline" else num_processes(cluster)
    cpu = min(1.0, math.floor(1000 * available.get("CPU", 0) / (processes * share)) / 1000)
    if cluster.runtime == "inline":
        return [Worker(cluster.num_gpus_per_learner or cluster.num_gpus_per_env_runner, 1).bundle(cpu)]
    return [{"CPU": cpu}, *(worker.bundle(cpu) for worker in workers(cluster))]


def shortfall(cluster: ClusterConfig, available: Mapping[str, float]) -> str | None:
    """What a Ray instance lacks for a run to start."""
    needed = reservations(cluster, available, share=2 if cluster.address else 1)  # with the runners' minimum
    for kind in ("GPU", "CPU"):
        if (total := sum(bundle.get(kind, 0) for bundle in needed)) > available.get(kind, 0) + 1e-6:
            return f"this run needs {total:g} {kind}s to start, and the cluster has {available.get(kind, 0):g}."
    return None


def trials_on_cluster(cluster: ClusterConfig, available: Mapping[str, float]) -> int:
    """How many such trials a Ray cluster holds with all their env runners."""
    return max(1, int(available.get("CPU", 0) // sum(worker.cpus for worker in workers(cluster))))


def trials_on_machine(cluster: ClusterConfig, trial_bytes: int, cores: int, memory_bytes: int) -> int:
    learning = cluster.num_learners * learner(cluster).cpus
    if cluster.runtime == "inline":
        by_cores = cores // learning
    else:  # env runners spend much of their time waiting for the learner
        by_cores = math.ceil(cores / (learning + cluster.num_env_runners / 2))
    return max(1, min(by_cores, int(_USABLE_MEMORY * memory_bytes / max(1, trial_bytes))))
