"""The objects that a checkpoint's config describes."""

from typing import Any

from rlpipe.algorithms.base import BaseAlgorithm, make_algorithm
from rlpipe.core.config import EvaluationConfig, NetworkConfig, parse
from rlpipe.core.objects import check_rebuildable
from rlpipe.core.reports import Counters
from rlpipe.core.spec import EnvSpec
from rlpipe.runs.checkpoints import Checkpoint
from rlpipe.runs.trust import allow_imports_for


def evaluation_of(saved: Checkpoint) -> EvaluationConfig:
    return parse(EvaluationConfig, saved.config["evaluation"], "evaluation")


def algorithm_from(config: dict[str, Any], spec: EnvSpec, counters: Counters, **network: Any) -> BaseAlgorithm:
    """The algorithm of a saved config, with its clock at `counters` and with changes to its `network`."""
    allow_imports_for(config)
    check_rebuildable(config, ("network", "algorithm"), "pass {} to rlpipe.load_policy or rlpipe.export_onnx")
    algorithm = make_algorithm(config["algorithm"], spec, parse(NetworkConfig, config["network"] | network, "network"))
    algorithm.run_clock.set(counters.env_steps, counters.updates)
    return algorithm
