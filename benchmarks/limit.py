"""The env steps per second that the cores would allow if only the environment and the matrix products took time.

limit.py WORKLOAD prints it. It is cores ÷ (seconds for an env step + that step's arithmetic ÷ the best product rate).
"""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from common import job_of, rate_of
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from workloads import WORKLOADS

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.compat import machine
from rlpipe.engine.tape import Tape
from rlpipe.learning.feeds import make_feed
from rlpipe.learning.learner import Learner
from rlpipe.sources.opening import open_source
from rlpipe.spec.group import Group
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.metrics import Tally

_SHAPES = [(256, 128, 128), (32, 128, 512), (64, 3136, 512), (256, 256, 256)]  # M, K and N of [M, K] @ [K, N]
_WINDOWS = 3  # of each timing, which counts with its best
_PRODUCT_WINDOW_S, _STEP_WINDOW_S = 0.04, 0.4


class Limit:
    def __init__(self, overrides: list[str]) -> None:
        # Without recordings, no kernel skips an image's empty cells, and the counter sees every product.
        self._job = job_of([*overrides, "cluster.cpu_graphs=false"])
        torch.set_num_threads(1)
        self._acting, self._learning = count_flops(self._job)

    def measure(self) -> dict[str, Any]:
        """The environment and the products are timed alone, on one thread."""
        env_step_s, rates = env_step_seconds(self._job), product_rates()
        arithmetic_s = (self._acting + self._learning) / max(rates.values())
        return {
            "steps_per_s": machine.num_cores() / (env_step_s + arithmetic_s),
            "env_step_s": env_step_s,
            "acting_flops": self._acting,
            "learning_flops": self._learning,
            "flops_per_s": rates,
        }


def count_flops(job: Job) -> tuple[float, float]:
    """The floating-point operations in the products and convolutions of acting, and of learning, for one env step."""
    config, algorithm = job.config, algorithm_of(job)
    runner, learner, feed = EnvRunner(job, 0), Learner(algorithm, 0), make_feed(algorithm, config, Group(), 0)
    while not feed.may_train([feed.status()]):
        feed.add(runner.sample(), 0)
    learner.update(feed.sample(), Tally())  # the first one also calibrates the networks
    sample = feed.sample()
    acting, learning = _flops_of(runner.sample), _flops_of(lambda: learner.update(sample, Tally()))
    runner.close()
    rows = config.cluster.rollout_fragment_length * config.cluster.num_envs_per_env_runner
    ratio = config.replay.samples_per_insert if config.replay.enabled else algorithm.settings.num_epochs
    return acting / rows, ratio * learning / sample.batch.env_steps


def _flops_of(work: Callable[[], Any]) -> int:
    """oneDNN is turned off, because its LSTM is one operator whose products the counter does not see."""
    was_enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        with FlopCounterMode(display=False) as counter:
            work()
    finally:
        torch.backends.mkldnn.enabled = was_enabled
    return counter.get_total_flops()


def env_step_seconds(job: Job) -> float:
    """Under random actions, with the workload's number of copies."""
    copies, rng = job.config.cluster.num_envs_per_env_runner, np.random.default_rng(0)
    source = open_source(job.config.env, copies)
    source.reset(0)
    rate = _best_rate(lambda: source.step({SOLE: job.spec.actions.random(rng, copies)}), _STEP_WINDOW_S)
    source.close()
    return 1 / (copies * rate)


def product_rates() -> dict[str, float]:
    """Each library's float32 operations a second, on the shape that suits it best."""
    rates: dict[str, float] = {}
    for m, k, n in _SHAPES:
        for library, product in _products(torch.randn(m, k), torch.randn(k, n)).items():
            rates[library] = max(rates.get(library, 0), 2 * m * k * n * _best_rate(product, _PRODUCT_WINDOW_S))
    return rates


def _products(a: Tensor, b: Tensor) -> dict[str, Callable[[], Any]]:  # [M, K], [K, N]
    products = {"torch": functools.partial(torch.mm, a, b, out=a @ b), "rlpipe": Tape(lambda: [a @ b])}
    if torch.backends.mkldnn.is_available():  # it gets its weights in its own layout, as it would keep them
        weight = torch.ops.mkldnn._reorder_linear_weight(b.T.contiguous(), len(a))
        products["onednn"] = functools.partial(torch.ops.mkldnn._linear_pointwise, a, weight, None, "none", [], "")
    return products


def _best_rate(step: Callable[[], Any], seconds: float) -> float:
    return max(rate_of(step, seconds) for _ in range(_WINDOWS))


if __name__ == "__main__":
    print(json.dumps(Limit(WORKLOADS[sys.argv[1]]).measure()))
