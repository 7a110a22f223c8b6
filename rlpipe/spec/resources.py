"""The CPUs, GPUs and memory that a run needs, and how many runs a machine or a cluster can hold."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from rlpipe.spec.config import ClusterConfig

Bundle = dict[str, float]  # amounts of resources, under Ray's names for them

# A cluster may offer the CPUs of its GPU nodes under this name, which keeps env runners off those nodes. Its head node
# then has one unit of this resource too, which tells the job to ask for it.
LEARNER_CPU = "learner_CPU"
MOST_WORKERS_PER_CORE = 16
# A learner holds three copies of a dataset while it stores it. Reading it takes two, since the arrays are held
# both as they were stored and as a network takes them.
COPIES_TO_STORE, COPIES_TO_READ = 3, 2
_BYTES_PER_PROCESS = 250e6
_RAY_PROCESSES = 3
_USABLE_MEMORY = 0.8
_TOKEN_BYTES = 2**20  # the trial reserves this much, only because Ray refuses an empty bundle


class Worker(NamedTuple):
    gpus: float  # this field comes first, so that workers sort by how hard they are to place
    cpus: int

    def bundle(self, cpus: float | None = None) -> Bundle:
        return {"CPU": self.cpus if cpus is None else cpus} | ({"GPU": self.gpus} if self.gpus else {})


EVALUATOR = Worker(0, 1)


class Node:
    """The resources that are still free on a machine. A worker's fraction of a GPU must come from a single device."""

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
    """What a learner needs, including its inference server, if any, which has as many threads as the learner."""
    threads = cluster.num_threads_per_learner
    return Worker(cluster.num_gpus_per_learner, 2 * threads if cluster.num_inference_servers else threads)


def runner(cluster: ClusterConfig) -> Worker:
    return Worker(cluster.num_gpus_per_env_runner, 1)


def workers(cluster: ClusterConfig) -> list[Worker]:
    """The learners, the evaluator and the env runners, in the order of their bundles."""
    return [*[learner(cluster)] * cluster.num_learners, EVALUATOR, *[runner(cluster)] * cluster.num_env_runners]


def num_processes(cluster: ClusterConfig) -> int:
    """The number of processes in a run on Ray, including the trial's own."""
    return 1 + len(workers(cluster)) + cluster.num_inference_servers


def num_gpus(cluster: ClusterConfig) -> int:
    """The number of whole GPUs that a run needs. An inline run is a single process, and so uses at most one."""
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
    """The bundles that a trial and its workers reserve, if `share` trials run at the same time.

    On one machine, the CPUs are divided among the processes, however few there are. On a cluster, the runners are left
    out of the reservation, so that they can come and go. In a sweep, however, each trial reserves its minimum number of
    runners. Otherwise the trials' learners could take all the resources, and no runner could start.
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
    """A sentence that says which resources a Ray instance lacks to start the run, or None if it has enough."""
    needed = reservations(cluster, available, share=2 if cluster.address else 1)  # share=2 adds the fewest runners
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
