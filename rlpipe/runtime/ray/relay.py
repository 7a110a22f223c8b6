"""Weights leave a learner's node once, however many nodes its runners are on."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlpipe.spec.fragment import Weights

_SMALLEST_RELAYED = 1_000_000  # bytes; Ray hands a task's small result back to its caller


class _Copier:
    def pass_on(self, weights: Weights) -> Weights:
        return weights


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


class Relay:
    """An actor on one of the runners' nodes copies each version there, and the other nodes fetch that copy.

    If the node is lost, Ray starts the actor elsewhere and asks it again. A task would often wait for a new process,
    since Ray keeps no idle one on a node whose CPUs are taken.
    """

    def __init__(self) -> None:
        self.nodes: dict[int, str] = {}  # by runner
        self._kind: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Copier)
        self._copier: Any = None
        self._node = ""

    def publish(self, weights: Weights) -> ray.ObjectRef:
        stored, others = ray.put(weights), set(self.nodes.values()) - {this_node()}
        if len(others) < 2 or sum(array.nbytes for array in weights.arrays.values()) < _SMALLEST_RELAYED:
            return stored
        if self._node not in others:
            self._node = min(others)
            place = NodeAffinitySchedulingStrategy(self._node, soft=True)
            self._copier = self._kind.options(scheduling_strategy=place).remote()
        return self._copier.pass_on.remote(stored)
