"""Shares the copies of an environment among more runners, where the learner would otherwise wait for them."""

from typing import Any

from torch import nn

from rlpipe.compat import machine
from rlpipe.spec.config import Experiment

_USUAL_COPIES = 32  # copies in each runner; any other default was tuned for its algorithm, so we keep it
# The time to train one parameter on one sample. It includes a margin, because a timed step also contains the runner's
# own work.
_TRAINING_S = 5e-10


def use_idle_cores(values: dict[str, Any], config: Experiment, module: nn.Module, step_cpu_s: float) -> None:
    """Double the runners and halve their copies, if an env step takes longer than the training that is done for it.

    `step_cpu_s` is the time of one step of one copy. A batched simulator would gain nothing from this.
    """
    cluster = config.cluster
    is_local = cluster.runtime == "ray" and not cluster.address and config.transport.kind == "ray"
    is_plain = cluster.fit_to_env and cluster.num_envs_per_env_runner == _USUAL_COPIES and not config.env.is_game
    is_plain = is_plain and config.env.max_copies is None and cluster.inference == "local"
    has_cores = 2 * cluster.num_env_runners <= machine.num_cores() and not cluster.num_gpus_per_env_runner
    # A convolution uses each parameter many times, so the count below says nothing about its cost.
    if not (is_local and is_plain and has_cores) or any(isinstance(layer, nn.Conv2d) for layer in module.modules()):
        return
    ratio = config.replay.samples_per_insert if config.replay.enabled else config.algorithm.get("num_epochs")
    size = sum(parameter.numel() for parameter in module.parameters())
    if ratio and step_cpu_s / cluster.num_env_runners > ratio * size * _TRAINING_S / cluster.num_learners:
        values["cluster"]["num_env_runners"] *= 2
        values["cluster"]["num_envs_per_env_runner"] //= 2
