"""Inspects the inputs of a module's layers, before any statistics are fitted to them."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.base import Algorithm
from rlpipe.learning.readings import are_usual
from rlpipe.networks.scaling import scalers_in
from rlpipe.replay.rollouts import Rollouts
from rlpipe.replay.sequences import Sequences
from rlpipe.replay.views import Batch

_PROBE = 3  # a test input that any likely shift or scale in a user's module would change


def scalers_of_changed_inputs(algorithm: Algorithm) -> list[int]:
    """The indices, in `scalers_in(module)`, of the scalers whose input is not the raw observation.

    They must not be fitted, because the statistics are gathered from raw observations.
    """
    agent, changed = Agent(algorithm, 2), set()

    def watch(place: int, x: Tensor, *_: Any) -> Tensor:
        if not torch.allclose(x.float(), torch.tensor(float(_PROBE))):
            changed.add(place)
        return torch.zeros_like(x, dtype=torch.float32)

    for place, scaler in enumerate(scalers_in(agent.module)):
        vars(scaler)["forward"] = functools.partial(watch, place)
    with torch.random.fork_rng(devices=[]):
        agent.decide({part.name: part.blank(2) + _PROBE * (part.kind != "discrete") for part in algorithm.spec.parts})
    return sorted(changed)


def usual_observations(batch: Batch) -> dict[str, Tensor]:  # name -> [N, ...]
    """A batch's observations, without blank rows. Rows with an outlier are dropped too, if they are a minority."""
    if isinstance(batch, Sequences):  # rows before an episode's start and after its last observation are blank
        is_real = batch.final.cumsum(0) <= 1
        obs = {name: x[-len(is_real) :][is_real] for name, x in batch.obs.items()}
    else:
        obs = {name: x.flatten(0, 1) if isinstance(batch, Rollouts) else x for name, x in batch.obs.items()}
    vectors = [x.cpu().numpy() for x in obs.values() if x.ndim == 2 and x.is_floating_point()]
    is_usual = are_usual(np.concatenate(vectors, 1)) if vectors else np.zeros(1)
    return {name: x[torch.from_numpy(is_usual)] for name, x in obs.items()} if is_usual.mean() > 0.5 else obs
