"""What the cores allow with no replay and no transport, in a process of its own: ceiling.py WORKLOAD SECONDS."""

import json
import sys

import numpy as np
from common import job_of, rate_of

from rlpipe.acting.agent import Agent
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.config import machine
from rlpipe.learning.feeds import make_feed
from rlpipe.learning.learner import Learner
from rlpipe.runtime.ray.process import enter
from rlpipe.sources.opening import open_source
from rlpipe.spec.group import Group
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.metrics import Tally


def ceiling(workload: str, seconds: float) -> dict[str, float]:
    """Each part is timed alone, on one thread, in eager PyTorch."""
    job = job_of([f"experiment=bench_{workload}"])
    enter(job, threads=1)
    config, algorithm, width = job.config, algorithm_of(job), job.config.cluster.num_envs_per_env_runner
    source, agent, learner = open_source(config.env, width), Agent(algorithm, width), Learner(algorithm, 0)
    (turns,) = source.reset(0).turns
    obs, rng, feed = turns.obs, np.random.default_rng(0), make_feed(algorithm, config, Group(), 0)
    feed.add(EnvRunner(job, 0).sample(), 0)
    sample, tally = feed.sample(), Tally()

    def step() -> None:
        source.step({SOLE: job.spec.actions.random(rng, width)})

    parts = {
        "env_step_s": 1 / (width * rate_of(step, seconds / 4)),
        "action_s": 1 / (width * rate_of(lambda: agent.decide(obs), seconds / 4)),
        "sample_s": 1 / (len(sample.keys) * rate_of(lambda: learner.update(sample, tally), seconds / 2)),
    }
    total = parts["env_step_s"] + parts["action_s"] + config.replay.samples_per_insert * parts["sample_s"]
    return parts | {"steps_per_s": machine.num_cores() / total}


if __name__ == "__main__":
    print(json.dumps(ceiling(sys.argv[1], float(sys.argv[2]))))
