"""Rebuilds the objects that a checkpoint's config describes."""

from typing import Any

from rlpipe.algorithms.base import BaseAlgorithm, make_algorithm
from rlpipe.spec.config import EvaluationConfig, NetworkConfig
from rlpipe.spec.objects import check_rebuildable
from rlpipe.spec.reports import Counters
from rlpipe.spec.section import Fraction, Section, parse
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.variables import resolved
from rlpipe.store.checkpoints import Checkpoint
from rlpipe.store.trust import POLICY


class Randomness(Section):
    """How a policy departs from its greedy action. The fields are those of `evaluation`."""

    stochastic: bool
    epsilon: Fraction

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Randomness":
        """Return the randomness that the run's evaluations used."""
        return parse(cls, {name: config["evaluation"][name] for name in cls.model_fields}, "evaluation")

    def chosen(self, stochastic: bool | None) -> "Randomness":
        """Apply a caller's `stochastic` argument. None changes nothing, and False also turns epsilon off."""
        if stochastic is None:
            return self
        return Randomness(stochastic=True, epsilon=self.epsilon) if stochastic else GREEDY


GREEDY = Randomness(stochastic=False, epsilon=0)


def evaluation_of(saved: Checkpoint) -> EvaluationConfig:
    return parse(EvaluationConfig, saved.config["evaluation"], "evaluation")


def algorithms_from(saved: Checkpoint) -> dict[str, BaseAlgorithm]:
    """Build the algorithm of each policy in the checkpoint."""
    return {policy: algorithm_from(saved.config, spec, saved.snapshot.counters) for policy, spec in saved.specs.items()}


def algorithm_from(config: dict[str, Any], spec: EnvSpec, counters: Counters, **network: Any) -> BaseAlgorithm:
    """Build the algorithm of a saved config, with its clock set to `counters`. `network` overrides network settings.

    It imports and calls what the config names, so a run from elsewhere must have passed `trust.admit`.
    """
    config = resolved(config, POLICY)
    check_rebuildable(config, POLICY, "pass {} to rlpipe.load_policy or rlpipe.export_onnx")
    algorithm = make_algorithm(config["algorithm"], spec, parse(NetworkConfig, config["network"] | network, "network"))
    algorithm.run_clock.set(counters.kept_steps, counters.updates)
    return algorithm
