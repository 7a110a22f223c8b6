"""The CPU's and the GPU's fast learners against the plain one."""

import numpy as np
import pytest
import torch
from builders import DPG, PPO, SAC, atari_env, gym_env, make_job

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.config.compose import compose
from rlpipe.engine.native import crew
from rlpipe.learning.cpu_learner import CpuLearner
from rlpipe.learning.feeds import make_feed
from rlpipe.learning.gpu_learner import GpuLearner
from rlpipe.learning.learner import Learner
from rlpipe.networks.recurrent import make_core
from rlpipe.spec.errors import DivergedError
from rlpipe.spec.group import Group
from rlpipe.spec.metrics import Tally

R2D2 = compose(["algorithm=r2d2", "algorithm.sequence_length=6", "algorithm.batch_size=8"])[0]["algorithm"]
ALGORITHMS = {
    "apex_dqn": {"max_grad_norm": 0.1, "target_update_every": 3},
    "rmsprop": {"optimizer": "rmsprop", "optimizer_eps": 1e-2},
    "r2d2": R2D2,
    "gru": R2D2 | {"core": "gru"},
    "lru": R2D2 | {"core": "lru"},
    "apex_dpg": DPG,
    "ppo": PPO,
    "recurrent ppo": PPO | {"core": "lstm"},
    "impala": PPO | {"_target_": "rlpipe.algorithms.impala.IMPALA", "clip_param": None, "core": "lru"},
}
ON_THE_CPU_ALONE = {
    "td3": DPG | {"twin_q": True, "target_noise": 0.2},
    "sac": SAC,
    "frames": {"huber_delta": 0.01, "advantage_learning": 0.5},
    "r2d2 on frames": R2D2 | {"batch_size": 2},
    "gaussian ppo": PPO,
}


def samples_of(name):
    is_continuous = name in ("apex_dpg", "td3", "sac", "gaussian ppo")
    env = gym_env("Pendulum-v1" if is_continuous else "CartPole-v1", max_episode_steps=7)
    job = make_job(
        algorithm=(ALGORITHMS | ON_THE_CPU_ALONE)[name],
        env=atari_env("pong", max_frames=60) if "frames" in name else env,
        network={"layer_norm": True, "halve_images": True, "subtract_background": True} if "frames" in name else {},
        cluster={"num_envs_per_env_runner": 4},
    )
    algorithm, runner = algorithm_of(job), EnvRunner(job, 0)
    feed = make_feed(algorithm, job.config, Group(), 0)
    for _ in range(3):
        feed.add(runner.sample(), lag=0)
    return algorithm, [feed.sample() for _ in range(12)]


def outcome(learner, samples):
    torch.manual_seed(0)
    tally = Tally()
    done = [each for sample in samples for each in learner.submit(sample, tally)] + learner.flush(tally)
    assert not tally.warnings
    return np.array(done), tally.means(), learner.get_state()


def assert_alike(found, expected, tolerance):
    np.testing.assert_allclose(found[0], expected[0], rtol=tolerance, atol=tolerance / 10)
    assert found[1] == pytest.approx(expected[1], rel=tolerance, abs=tolerance / 10)
    for key, array in expected[2].items():
        np.testing.assert_allclose(found[2][key], array, rtol=10 * tolerance, atol=tolerance / 5, err_msg=key)


@pytest.mark.parametrize("name", [*ALGORITHMS, "td3", "sac", "frames", "r2d2 on frames", "gaussian ppo"])
def test_replayed_updates_are_the_eager_ones(name):
    algorithm, samples = samples_of(name)
    assert_alike(outcome(fast := CpuLearner(algorithm, 0), samples), outcome(Learner(algorithm, 0), samples), 1e-3)
    left = [call for each in fast._recordings.values() for call in each.replay.args[-1].left_to_torch]
    assert fast._recordings and {call.name for call in left} <= {"randn_like"}


@pytest.mark.parametrize("name", ["apex_dqn", "frames", "r2d2"])
def test_threads_do_not_change_an_update(name, monkeypatch):
    monkeypatch.setattr(crew, "_LEAST_CYCLES", 1)
    algorithm, samples = samples_of(name)
    shared = outcome(fast := CpuLearner(algorithm, 0, threads=3), samples)
    np.testing.assert_equal(shared, outcome(CpuLearner(algorithm, 0), samples))
    assert fast._crew._board.any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALGORITHMS)
def test_graphed_and_late_updates_are_those_of_the_cpu(name):
    algorithm, samples = samples_of(name)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = outcome(fast := GpuLearner(algorithm, 0, "cuda"), samples)
    assert_alike(found, outcome(Learner(algorithm, 0), samples), 1e-3)
    assert fast._recordings


@pytest.mark.gpu
def test_a_diverged_loss_is_named_by_its_update_before_anything_is_saved():
    algorithm, samples = samples_of("apex_dqn")
    samples[5].batch.reward[0] = np.inf
    learner = GpuLearner(algorithm, 0, "cuda")
    for sample in samples[:6]:
        learner.submit(sample, Tally())
    with pytest.raises(DivergedError, match="at update 6"):
        learner.flush(Tally())


@pytest.mark.parametrize("kind", ["lstm", "gru", "lru"])
def test_the_burn_in_skips_each_sequences_blank_rows(kind):
    core, x, blank = make_core(kind, 3, 4), torch.randn(5, 4, 3), [0, 2, 5, 4]
    state = torch.randn(4, core.state_size)
    each = [core(x[n:, [b]], state[[b]])[1] if n < 5 else state[[b]] for b, n in enumerate(blank)]
    torch.testing.assert_close(core.burn_in(x, state, torch.tensor(blank)), torch.cat(each))
