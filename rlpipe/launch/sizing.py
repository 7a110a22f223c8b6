"""Works out which machines a cluster needs for a job's workers."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlpipe.launch.machines import MACHINES
from rlpipe.launch.settings import Nodes, Pools, Settings, SlurmSettings
from rlpipe.spec import resources
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError, suggest
from rlpipe.spec.resources import COPIES_TO_READ, COPIES_TO_STORE, Node, Worker
from rlpipe.spec.section import Section


class Group(Section):
    """Machines of one kind."""

    name: str
    instance_type: str | None
    cpus: int
    gpus: int
    memory_gb: float | None
    min_nodes: int
    max_nodes: int
    spot: bool
    learner_cpus: int = 0  # how many of `cpus` are reserved for learners that use a GPU


@dataclass(frozen=True)
class Demand:
    """What one trial asks of a cluster."""

    learners: list[Worker]
    others: list[Worker]  # the env runners and the evaluator
    replay_gb: float  # the replay's size in each learner
    dataset_gb: float = 0  # the size of one uncompressed copy of the dataset
    is_offline: bool = False

    @classmethod
    def of(cls, config: Experiment, replay_bytes: int = 0, dataset_bytes: int = 0) -> "Demand":
        workers, count = resources.workers(config.cluster), config.cluster.num_learners
        replay_gb, dataset_gb = replay_bytes / count / 2**30, dataset_bytes / 2**30
        return cls(workers[:count], workers[count:], replay_gb, dataset_gb, config.is_offline)

    def memory_gb(self, learners: int) -> float:
        """The memory of a node with this many learners. In a run from a dataset, the evaluator may share that node."""
        copies = COPIES_TO_STORE * learners + COPIES_TO_READ * self.is_offline
        return self.replay_gb * learners + self.dataset_gb * copies


def lay_out(settings: Settings, trials: Sequence[Demand], at_once: int) -> tuple[list[Group], int]:
    """Return machines that can run any `at_once` of the trials together, and the number of trials that they run.

    That number is lower than `at_once` if the `max_nodes` caps do not allow so many.
    """
    largest = sorted(trials, key=lambda trial: _totals(trial.learners + trial.others), reverse=True)
    largest = (largest + largest[:1] * at_once)[:at_once]  # pad with the largest, since a search has unknown trials

    def machines(together: Sequence[Demand]) -> list[Group]:
        if isinstance(settings, SlurmSettings):
            return [_allocation(settings.nodes, trials, together)]
        return _pools(settings, trials, together) if isinstance(settings, Pools) else []

    for count in range(at_once, 1, -1):
        with contextlib.suppress(ConfigError):
            return machines(largest[:count]), count
    return machines(largest[:1]), 1


def _pools(settings: Pools, trials: Sequence[Demand], largest: Sequence[Demand]) -> list[Group]:
    head = _group(settings, "head", [Worker(0, 1)]).model_copy(update={"min_nodes": 1, "max_nodes": 1, "spot": False})
    # Runs from a dataset have no env runners, so their evaluators share the learners' nodes. A pod grows to hold one.
    is_offline = all(trial.is_offline for trial in trials)
    extra = resources.EVALUATOR.cpus if is_offline else 0
    learners = _group(settings, "learners", [Worker(w.gpus, w.cpus + extra) for one in trials for w in one.learners])
    runners = _group(settings, "runners", [worker for trial in trials for worker in trial.others])

    def split(these: Sequence[Demand]) -> tuple[list[Worker], list[Worker]]:
        """Split the workers between the two pools. A learner without a GPU does not get a GPU machine."""
        ours = [worker for trial in these for worker in trial.learners]
        rest = [worker for trial in these for worker in trial.others]
        idle = [worker for worker in ours if learners.gpus and not worker.gpus]
        return [worker for worker in ours if worker.gpus or not learners.gpus], idle + rest

    counts, loads, learner_cpus = [], [*([trial] for trial in trials), largest], 0
    for together in loads:
        ours, rest = split(together)
        nodes = _pack(ours, learners)
        learner_cpus = max([learner_cpus, *(learners.cpus - int(node.cpus) for node in nodes)])
        _check_cap(settings.learners, learners, len(nodes), ours)
        _check_cap(settings.runners, runners, len(_pack(rest, runners, beside=nodes)), rest)
        _check_memory(together[0], learners if ours else runners, math.ceil(len(ours) / len(nodes)) if ours else 1)
        counts.append((len(nodes), len(_pack(rest, runners))))
    most_learners, most_runners = map(max, zip(*counts, strict=True))
    if head.memory_gb and (to_read := COPIES_TO_READ * max(trial.dataset_gb for trial in trials)) > head.memory_gb:
        raise ConfigError(
            f"the head needs {to_read:,.1f} GB to check the dataset, and {_one(head)} has {head.memory_gb:g} GB.\n"
            f"Use a smaller dataset, or change {_memory_key(head)}."
        )

    def runner_nodes(together: Sequence[Demand]) -> int:
        """Count the runners' nodes that are needed once the spare CPUs of the learners' nodes are taken."""
        ours, rest = split(together)
        spare = [Node(learners.cpus - learner_cpus, 0) for _ in _pack(ours, learners)]
        return len(_pack(rest, runners, spare))

    fewest_runners, cap = max(map(runner_nodes, loads)), settings.runners.max_nodes
    # Reserve CPUs for the learners on the GPU machines. Otherwise env runners that are waiting for a node would take
    # those CPUs whenever a GPU is free, and no learner could then use that GPU.
    if learners.gpus and not runners.gpus and (cap is None or fewest_runners <= cap):
        learners = learners.model_copy(update={"learner_cpus": learner_cpus})
    groups = [
        head,
        _counted(settings.learners, learners, most_learners),
        _counted(settings.runners, runners, fewest_runners if is_offline else most_runners),
    ]
    return [group for group in groups if group.max_nodes]


def _allocation(nodes: Nodes, trials: Sequence[Demand], largest: Sequence[Demand]) -> Group:
    workers = [worker for trial in largest for worker in trial.learners + trial.others]
    cpus, gpus = nodes.cpus or _totals(workers)[1], nodes.gpus or 0
    fields: dict[str, Any] = nodes.model_dump() | {"cpus": cpus, "gpus": gpus, "max_nodes": 0}
    group = Group(name="nodes", **fields)
    loads = [*(trial.learners + trial.others for trial in trials), workers]

    def needed(group: Group) -> int:
        return max(len(_pack(load, group)) for load in loads)

    _check_cap(nodes, group, needed(group), workers)
    _check_memory(max(trials, key=lambda trial: trial.memory_gb(1)), group, 1)
    count = max(needed(group), nodes.min_nodes)
    # Request no more of each node than the job uses, since a smaller request waits less and costs less.
    for key in ("gpus", "cpus"):
        least = math.ceil(max(getattr(worker, key) for load in loads for worker in load))
        sizes = (group.model_copy(update={key: amount}) for amount in range(least, getattr(group, key)))
        group = next((smaller for smaller in sizes if needed(smaller) <= count), group)
    return group.model_copy(update={"min_nodes": count, "max_nodes": count})


def _group(settings: Pools, name: str, workers: list[Worker]) -> Group:
    nodes: Nodes = getattr(settings, name)
    size: dict[str, float | None]
    if (known := MACHINES.get(settings.target)) is None:  # a pod is as large as its largest worker
        size = {"cpus": max(w.cpus for w in workers), "gpus": math.ceil(max(w.gpus for w in workers))}
    elif nodes.instance_type in known:
        size = known[nodes.instance_type]._asdict()
    elif nodes.instance_type and nodes.cpus:
        size = {"gpus": 0}
    else:
        raise ConfigError(
            f"unknown instance type {nodes.instance_type} in launch.{name}.instance_type.\n"
            f"{suggest(nodes.instance_type or '', known, 'Check its spelling.')} If it exists, give its size too: "
            f"launch.{name}.cpus=N launch.{name}.gpus=N."
        )
    given = nodes.model_dump(exclude_none=True)
    fields: dict[str, Any] = {"instance_type": None, "memory_gb": None} | size | given | {"max_nodes": 0}
    return Group(name=name, **fields)


def _counted(nodes: Nodes, group: Group, needed: int) -> Group:
    wanted = max(needed, nodes.min_nodes)
    return group.model_copy(update={"max_nodes": wanted if nodes.max_nodes is None else min(wanted, nodes.max_nodes)})


def _pack(workers: list[Worker], group: Group, beside: Sequence[Node] = ()) -> list[Node]:
    """Place the workers first-fit, and return the nodes that had to be added.

    Spare capacity in `beside` is used first.
    """
    added, with_room = [], list(beside)
    for worker in sorted(workers, reverse=True):
        node = next((node for node in with_room if node.take(worker)), None)
        if node is None:
            if not (node := Node(group.cpus, group.gpus)).take(worker):
                key = f"launch.{group.name}." + ("instance_type" if group.instance_type else "cpus or .gpus")
                raise ConfigError(
                    f"a worker needs {worker.cpus} CPU(s) and {worker.gpus:g} GPU(s), and {_one(group)} has "
                    f"{group.cpus} and {group.gpus}.\nChange {key}, or the worker's cluster.* keys."
                )
            added.append(node)
            with_room.append(node)
        if not node.cpus:
            with_room.remove(node)
    return added


def _check_cap(nodes: Nodes, group: Group, needed: int, workers: list[Worker]) -> None:
    if nodes.max_nodes is not None and needed > nodes.max_nodes:
        gpus, cpus = _totals(workers)
        raise ConfigError(
            f"the job needs {cpus} CPU(s) and {gpus:g} GPU(s) for its {group.name}, which takes {needed} node(s), and "
            f"launch.{group.name}.max_nodes={nodes.max_nodes}.\nRaise that cap, use larger nodes, or shrink the job."
        )


def _check_memory(trial: Demand, group: Group, learners_per_node: int) -> None:
    if group.memory_gb and (needed := trial.memory_gb(learners_per_node)) > group.memory_gb:
        if trial.is_offline:
            what, cure = "the dataset needs", "Use a smaller dataset"
        elif trial.dataset_gb:
            what, cure = "the replay and the demonstrations need", "Lower replay.capacity, use fewer demonstrations"
        else:
            what, cure = "the replay needs", "Lower replay.capacity"
        raise ConfigError(
            f"{what} {needed:,.1f} GB on a learner's node, and {_one(group)} has {group.memory_gb:g} GB.\n"
            f"{cure}, or change {_memory_key(group)}."
        )


def _memory_key(group: Group) -> str:
    return f"launch.{group.name}." + ("instance_type" if group.instance_type else "memory_gb")


def _one(group: Group) -> str:
    return group.instance_type or f"a node of launch.{group.name}"


def _totals(workers: list[Worker]) -> tuple[float, int]:
    return sum(worker.gpus for worker in workers), sum(worker.cpus for worker in workers)
