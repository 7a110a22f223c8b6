"""Relays weights through another node, so that a learner's node sends them once however many nodes have runners."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlpipe.spec.fragment import Weights

_SMALLEST_RELAYED = 1_000_000  # bytes; Ray returns a small result to the caller, so relaying would not help


class _Copier:
    def pass_on(self, weights: Weights) -> Weights:
        return weights


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


class Relay:
    """Copies each version of the weights to one of the runners' nodes, from which the other nodes fetch it.

    An actor makes the copy. If its node is lost, Ray restarts the actor elsewhere and repeats the call. A task would
    often have to wait for a new process, since Ray keeps no idle worker on a node whose CPUs are all taken.
    """

    def __init__(self) -> None:
        self.nodes: dict[int, str] = {}  # each runner's node, by the runner's index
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
