"""Every algorithm's defaults on a GPU: all updates replay a graph, and none makes the host wait."""

from pathlib import Path

import numpy as np
import pytest
import torch
from builders import gym_env, make_job
from gymnasium import spaces
from logs import log_the_valve
from on_a_gpu import ONE_GPU, SEQUENCES, faults_of_a_run, small_job, waits

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of, get_weights, make_module
from rlpipe.learning.gpu_learner import GpuLearner
from rlpipe.learning.learner import Learner
from rlpipe.learning.loop import LearnerLoop
from rlpipe.networks.encoder import Encoder
from rlpipe.replay.feed import Sample
from rlpipe.replay.rollouts import Steps
from rlpipe.runtime.inline import InlineRunners
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.metrics import Tally
from rlpipe.spec.trees import map_tensors

pytestmark = pytest.mark.gpu

RUNS = {
    "apex_dqn": ["algorithm.lr=[[0,1e-3],[500,1e-4]]"],
    "apex_dqn, replay on the host": ["replay.device=cpu"],
    "apex_dqn, frames in bfloat16": ["env=atari", "network.conv_filters=[[2,8,8]]", "network.precision=bfloat16"],
    "apex_dqn, keypoints": ["env=atari", "network.conv_filters=[[2,8,8]]", "network.keypoints=[2,3,9]"],
    "apex_dqn, pooled filters": ["env=atari", "network.conv_filters=[[2,8,8]]", "network.pooled_filters=[2,3,9]"],
    "r2d2": SEQUENCES,
    "agent57": [*SEQUENCES, "algorithm.num_policies=2"],
    "apex_dpg": ["env=pendulum"],
    "sac": ["env=pendulum"],
    "ppo": ["env=pendulum"],
    "a2c": ["env=pendulum"],
    "impala": [],
    "bc": ["env=none", "data.path=plant"],
    "iql": ["env=none", "data.path=plant"],
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_has_no_wrong_device_no_wait_and_no_dropped_graph(name):
    if "env=none" in RUNS[name]:
        pytest.importorskip("minari")
        log_the_valve()
    assert faults_of_a_run(small_job(f"algorithm={name.partition(',')[0]}", *RUNS[name])) == []


def test_every_algorithm_is_among_those_runs():
    names = {path.stem for path in (Path(__file__).parents[2] / "conf" / "algorithm").glob("*.yaml")}
    assert {name for name in names if not name.startswith("rllib_")} <= set(RUNS)


def test_a_run_has_its_replay_on_the_device_and_resumes():
    job = make_job(cluster=ONE_GPU, stop={"env_steps": 64})
    (loop := LearnerLoop(job, InlineRunners(job))).advance(np.inf)
    (resumed := LearnerLoop(job, InlineRunners(job))).restore(loop.checkpoint(is_last=True))
    first, second = (each.trainees[SOLE] for each in (loop, resumed))
    assert first.learner.updates == second.learner.updates == 4
    np.testing.assert_equal(second.learner.get_state(), first.learner.get_state())
    assert first.feed.sample().batch.obs["obs"].is_cuda


def test_minibatches_of_three_sizes_take_turns_on_three_graphs():
    job = small_job("algorithm=ppo")
    algorithm, steps = algorithm_of(job), Steps.of([EnvRunner(job, 0).sample()])
    batches = [map_tensors(lambda x, size=size: x[:size], steps) for size in [5, 6, 7] * 6]
    samples = [Sample(np.arange(batch.size), np.ones(batch.size, np.float32), batch) for batch in batches]
    fast, plain, tally = GpuLearner(algorithm, 0, "cuda"), Learner(algorithm_of(job), 0), Tally()
    for sample in samples:
        fast.submit(sample, tally)
        plain.submit(sample, tally)
    fast.flush(tally)
    assert len(fast._recordings) == 3 and not tally.warnings
    for name, array in plain.get_weights().items():
        np.testing.assert_allclose(fast.get_weights()[name], array, atol=1e-4, err_msg=name)


def test_agent57_counts_what_it_takes_in_as_on_a_cpu_and_logs_it_one_fragment_late():
    job = small_job("algorithm=agent57", *RUNS["agent57"], "+env.kwargs.max_episode_steps=5")
    runner, rng, fragments = EnvRunner(job, 0), np.random.default_rng(0), []
    for fragment in (runner.sample() for _ in range(3)):
        names = "action", "reward", "first", "terminated", "final"
        rows = {name: getattr(fragment, name) for name in names} | fragment.notes
        rows |= {f"obs/{name}": x for name, x in fragment.obs.items()}
        fragments.append(rows | {"cell": rng.integers(20, size=fragment.final.shape, dtype=np.int32)})
    logs, weights = {}, {}
    for device in ("cpu", "cuda"):
        module = make_module(algorithm := algorithm_of(job), device=device)
        module.reward_limit.fill_(4 * algorithm.outlier_factor)  # a reward of 4 recurs
        with waits() as lines:
            logs[device] = [algorithm.take_in(module, rows) for rows in fragments]
        weights[device] = get_weights(module)
    assert lines == [] and weights["cuda"]["reward_weight"] == 0.25
    for name, array in weights["cpu"].items():
        np.testing.assert_allclose(weights["cuda"][name], array, rtol=1e-5, err_msg=name)
    assert "bonus" not in logs["cuda"][0]
    for late, prompt in zip(logs["cuda"][1:], logs["cpu"], strict=False):
        assert late["cells"] == prompt["cells"] > 0 and late["bonus"] == pytest.approx(prompt["bonus"])


@pytest.mark.parametrize(("shape", "most_apart"), [((84, 84, 4), 0), ((12, 30, 3), 0), ((21, 35, 1), 1)])
def test_a_halved_image_has_the_same_pixels_as_on_a_cpu(shape, most_apart):
    env = gym_env("builders:AnySpaces-v0", observation_space=spaces.Box(0, 255, shape, np.uint8))
    job = make_job(env=env, network={"halve_images": True, "conv_filters": [[1, 2, 2]]})
    (image,), pixels = Encoder(job.spec, job.config.network).branches, torch.randint(256, (5, *shape)).byte()
    gaps = (image._resized(pixels.to("cuda")).cpu().float() - image._resized(pixels)).abs()
    assert gaps.max() <= most_apart and gaps.mean() < 0.05
