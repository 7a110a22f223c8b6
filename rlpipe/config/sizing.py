"""Times one runner and one learner, and works out from that how fast the whole run would go."""

import dataclasses
import math
import time
from collections.abc import Callable

import torch

from rlpipe.learning.loop import LearnerLoop
from rlpipe.runtime.inline import InlineRunners
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.fragment import Fragment, Weights
from rlpipe.spec.job import Job

# The time that Ray adds on each side of a message, and its throughput, on one machine.
_MESSAGE_S, _BYTES_PER_S = 0.5e-3, 450e6
_WARM_UP_STEPS, _SETTLING_UPDATES = 1000, 6


@dataclasses.dataclass(frozen=True)
class Costs:
    """The measured costs of a run. All are for one env step, except for the last two."""

    runner_s: float
    learner_s: float  # the time to insert the step, and to do the training that is due for it
    fragment_bytes: float
    replay_bytes: float
    weight_bytes: int
    learner_cores: float = 1.0  # how many cores the learner's threads keep busy while it works


@dataclasses.dataclass(frozen=True)
class Plan:
    steps_per_s: float
    bottleneck: str
    runners_per_learner: float  # how many runners would keep one learner busy
    experience_bytes_per_s: float
    weight_bytes_per_s: float


class _TimedRunner(InlineRunners):
    seconds = cpu_seconds = bytes_sent = 0.0

    def receive(self, timeout: float, current: Callable[[], Weights], room: int | None) -> Fragment:
        current()  # getting the weights is the learner's work, so it happens before the timer starts
        start, cpu = time.perf_counter(), time.process_time()
        fragment = super().receive(timeout, current, room)
        self.seconds += time.perf_counter() - start
        self.cpu_seconds += time.process_time() - cpu
        self.bytes_sent += fragment.nbytes
        return fragment


def measure(job: Job, seconds: float) -> Costs:
    """Train inline for `seconds`, with one learner's share of the batch. A replay ratio of null is timed as 1."""
    config, learners = job.config, job.config.cluster.num_learners
    if config.is_offline:
        raise ConfigError("a run from data.path has no env runners to plan.\nTime it with stop.time_s=10.")
    replay = {"learning_starts": min(_WARM_UP_STEPS, config.replay.learning_starts), "device": "cpu"}
    replay |= {"samples_per_insert": config.replay.samples_per_insert or 1, "max_samples_per_insert": None}
    changes = {
        "algorithm": config.algorithm | {"batch_size": max(1, config.algorithm["batch_size"] // learners)},
        "cluster": config.cluster.model_copy(update={"num_env_runners": 1, "num_learners": 1, "runtime": "inline"}),
        "replay": config.replay.model_copy(update=replay),
        "stop": config.stop.model_copy(update={"env_steps": None, "updates": None, "time_s": None}),
        "evaluation": config.evaluation.model_copy(update={"every_env_steps": None}),
        "checkpoint": config.checkpoint.model_copy(update={"snapshot_every_env_steps": None}),
    }
    job = dataclasses.replace(job, config=config.model_copy(update=changes))
    torch.set_num_threads(config.cluster.num_threads_per_learner)
    source = _TimedRunner(job)
    loop = LearnerLoop(job, source)
    trainees = loop.trainees.values()

    def to_next_fragment() -> tuple[int, float]:
        """Run until a fragment arrives. Starting and ending there makes the measurement cover whole cycles."""
        sent = source.bytes_sent
        while source.bytes_sent == sent:
            counters = loop.advance(1e-3).counters
        return counters.env_steps, counters.time_s

    try:
        while min(trainee.learner.updates for trainee in trainees) < _SETTLING_UPDATES:
            loop.advance(0.05)
        first_step, start = to_next_fragment()
        source.seconds = source.cpu_seconds = source.bytes_sent = 0.0
        cpu = time.process_time()
        loop.advance(seconds)
        last_step, end = to_next_fragment()
        cpu = time.process_time() - cpu - source.cpu_seconds
    finally:
        source.close()
    steps = last_step - first_step
    return Costs(
        source.seconds / steps,
        (end - start - source.seconds) / steps,
        source.bytes_sent / steps,
        sum(each.feed.nbytes for each in trainees) / sum(each.feed.env_steps for each in trainees)
        if config.replay.enabled
        else 0,
        sum(array.nbytes for each in trainees for array in each.learner.get_weights().values()),
        cpu / (end - start - source.seconds),
    )


def plan(config: Experiment, costs: Costs, cores: float = math.inf) -> Plan:
    cluster = config.cluster
    steps_per_fragment = cluster.rollout_fragment_length * cluster.num_envs_per_env_runner
    fragments_per_refresh = -(-cluster.weight_sync_steps // cluster.rollout_fragment_length)
    weight_bytes = costs.weight_bytes / (steps_per_fragment * fragments_per_refresh)  # for one env step
    if cluster.runtime == "inline":
        return Plan(1 / (costs.runner_s + costs.learner_s), "the one process", costs.runner_s / costs.learner_s, 0, 0)
    message_s = _MESSAGE_S / steps_per_fragment + costs.fragment_bytes / _BYTES_PER_S
    runner_s = costs.runner_s + message_s + weight_bytes / _BYTES_PER_S
    learner_s = costs.learner_s + message_s + weight_bytes / _BYTES_PER_S / cluster.runners_per_learner
    limits = {
        "the env runners": max(1, cluster.num_env_runners) / runner_s,
        "the cores": cores / (runner_s + learner_s * costs.learner_cores),
    }
    # Without a replay ratio, the runners of an off-policy run never wait for the learners.
    if config.replay.samples_per_insert or not config.replay.enabled:
        limits["the learners"] = cluster.num_learners / learner_s
    bottleneck = min(limits, key=limits.__getitem__)
    rate = limits[bottleneck]
    return Plan(rate, bottleneck, runner_s / learner_s, rate * costs.fragment_bytes, rate * weight_bytes)
