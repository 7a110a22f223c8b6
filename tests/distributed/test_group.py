"""Learners joined by real gloo, each on a thread."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from builders import DPG, PPO, gym_env, make_fragment, make_job, pixel_spec, replay_config

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.config.compose import compose
from rlpipe.learning.feeds import make_feed
from rlpipe.learning.learner import Learner
from rlpipe.learning.loop import LearnerLoop
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.feed import Sample
from rlpipe.replay.views import TransitionView
from rlpipe.runtime.inline import InlineRunners
from rlpipe.runtime.ray.group import TorchGroup, gpus_of_the_node
from rlpipe.spec.errors import RunError, WorkerLost
from rlpipe.spec.group import Group
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.metrics import Tally
from rlpipe.spec.reports import Counters

R2D2 = compose(["algorithm=r2d2", "algorithm.sequence_length=6", "algorithm.batch_size=8"])[0]["algorithm"]
ALGORITHMS = {"apex_dqn": {}, "r2d2": R2D2, "apex_dpg": DPG, "ppo": PPO}


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def together(work, size=2):
    store = dist.HashStore()
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(lambda rank: work(TorchGroup(store, rank, size, 60)), range(size)))


def job_for(name, **changes):
    env = gym_env("Pendulum-v1" if name == "apex_dpg" else "CartPole-v1", max_episode_steps=7)
    return make_job(algorithm=ALGORITHMS[name], env=env, **changes)


def part_of(batch, items):
    """Sequences have their items along the second axis, but for two fields."""
    is_sequences = hasattr(batch, "blank_rows")

    def cut(name, value):
        if isinstance(value, dict):
            return {key: cut(key, x) for key, x in value.items()}
        if name == "env_steps":
            return int((~batch.final[:6, items]).sum())
        return value[:, items] if is_sequences and name not in ("state", "blank_rows") else value[items]

    return batch and type(batch)(**{name: cut(name, value) for name, value in vars(batch).items()})


@pytest.mark.parametrize("name", ALGORITHMS)
def test_two_learners_with_half_the_batch_each_make_one_learners_update(name):
    job = job_for(name, cluster={"num_envs_per_env_runner": 4})
    algorithm, runner = algorithm_of(job), EnvRunner(job, 0)
    feed = make_feed(algorithm, job.config, Group(), 0)
    for _ in range(3):
        feed.add(runner.sample(), lag=0)
    samples = [feed.sample() for _ in range(3)]
    learners = [Learner(algorithm, 0) for _ in range(3)]  # here, since threads share torch's generator

    def train(learner, group):
        learner._group = learner.scales._group = group
        mine = slice(group.rank, None, group.size)
        for whole in samples:
            halves = part_of(whole.batch, mine), part_of(whole.whole_round, mine)
            learner.update(Sample(whole.keys[mine], whole.weights[mine], *halves), Tally())
        return learner.get_state()

    alone = train(learners[2], Group())
    first, second = together(lambda group: train(learners[group.rank], group))
    for key, array in alone.items():
        np.testing.assert_array_equal(first[key], second[key], err_msg=key)
        np.testing.assert_allclose(first[key], array, rtol=2e-3, atol=1e-5, err_msg=key)


def test_importance_weights_allow_for_the_shard_that_an_item_came_from():
    def weights(group):
        buffer = ReplayBuffer(pixel_spec(), replay_config(alpha=1, beta=1), TransitionView(1, 0.5), 0)
        priority = [[-1, 1, 1, 2], [-1, 10, 70, -1]][group.rank]
        buffer.add(make_fragment(pixel_spec(), "....", range(4), priority=priority))
        return buffer.sample(8, group).weights.tolist()

    # The chances are 1/4, 1/4, 1/2 in one shard and 1/8, 7/8 in the other, whatever the priorities' scale.
    assert together(weights) == [[0.5] * 4 + [0.25] * 4, pytest.approx([1] + [1 / 7] * 7)]


class Slow(InlineRunners):
    """Has a fragment at every fifth call."""

    calls = 0

    def receive(self, *arguments):
        self.calls += 1
        return None if self.calls % 5 else super().receive(*arguments)


@pytest.mark.parametrize("name", ["apex_dqn", "ppo"])
def test_a_starved_learner_blocks_nothing_and_all_hold_one_ratio(name):
    cluster = {"num_learners": 2, "num_env_runners": 2}
    job = job_for(name, cluster=cluster, network={"normalize": True}, stop={"env_steps": 400})
    sources = [InlineRunners(job), Slow(dataclasses.replace(job, restart_count=1))]
    for source in sources:  # like every real source, they ask for no more than there is room for
        source.receive = lambda t, c, room, inner=source.receive: inner(t, c, room) if room != 0 else None
    loops = []

    def run(group):
        loops.append(loop := LearnerLoop(job, sources[group.rank], group))
        loop.trainees[SOLE].learner.module.load_state_dict(first_weights)
        loop.trainees[SOLE].learner.target.load_state_dict(first_weights)
        loop._before = Counters(time_s=group.rank)  # their clocks differ
        while not (progress := loop.advance(0.02)).stop_reason:
            pass
        return progress.counters

    first_weights = Learner(algorithm_of(job), 0).module.state_dict()
    counters, others = together(run)
    assert counters == others and counters.updates > 20
    if name == "apex_dqn":
        assert counters.trained_steps == 8 * counters.updates == pytest.approx(counters.env_steps - 32, abs=8)
    one, two = (loop.trainees[SOLE].learner.get_weights() for loop in loops)
    assert all(np.array_equal(one[key], two[key]) for key in one)
    assert one["encoder.branches.0.seen"][0, 0] > 350  # rows of both


def test_learners_follow_a_schedule_by_the_steps_of_all_and_one_logs_it():
    algorithm = {"lr": [[0, 0.02], [800, 0]], "advantage_learning": [[0, 0], [800, 0.8]]}
    two = {"cluster": {"num_learners": 2, "num_env_runners": 2}, "stop": {"env_steps": 200}}
    job = make_job(algorithm=algorithm, env=gym_env("CartPole-v1"), **two)
    sources = [InlineRunners(job), Slow(dataclasses.replace(job, restart_count=1))]
    building = threading.Lock()  # a module's first weights come from the process's one generator

    def run(group):
        with building:
            loop = LearnerLoop(job, sources[group.rank], group)
        while not (progress := loop.advance(0.02)).stop_reason:
            pass
        assert not progress.tally.warnings
        return progress, loop.trainees[SOLE].learner

    (first, one), (second, two) = together(run)
    rate = 0.02 * (1 - first.counters.env_steps / 800)
    assert first.gauges["schedules/lr"] == pytest.approx(rate) and "schedules/lr" not in second.gauges
    assert [each._optimizers._named["main"].param_groups[0]["lr"] for each in (one, two)] == pytest.approx([rate] * 2)
    np.testing.assert_equal(one.get_weights(), two.get_weights())


def test_a_learner_sees_its_own_gpu_first_and_then_those_of_its_node():
    store, places = dist.HashStore(), [("a", "2"), ("b", "0"), ("a", "0"), ("a", "5")]
    with ThreadPoolExecutor(4) as pool:
        visible = list(pool.map(lambda rank: gpus_of_the_node(store, rank, 4, *places[rank]), range(4)))
    assert visible == ["2,0,5", "0", "0,2,5", "5,2,0"]


@pytest.mark.gpu(only="real")
def test_gpu_tensors_pass_through_nccl_and_through_gloo():
    alone, tensor = TorchGroup(dist.HashStore(), 0, 1, 60, nccl=True), torch.ones(3, device="cuda")
    alone.all_reduce(tensor)
    assert tensor.tolist() == [1, 1, 1]

    def add(group):
        group.all_reduce(mine := torch.full((2,), group.rank + 1.0, device="cuda"))
        return mine.tolist()

    assert together(add) == [[3, 3]] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="NCCL may work here")
def test_nccl_that_cannot_start_is_named_and_is_no_lost_learner():
    with pytest.raises(RunError, match="NCCL could not connect the learners: .*NCCL") as caught:
        TorchGroup(dist.HashStore(), 0, 1, 60, nccl=True)
    assert not isinstance(caught.value, WorkerLost)
