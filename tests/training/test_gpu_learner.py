import numpy as np
import pytest
import torch
from builders import DPG, PPO, gym_env, make_job

from rlpipe.cli.compose import compose
from rlpipe.core.errors import DivergedError
from rlpipe.core.group import Group
from rlpipe.core.metrics import Tally
from rlpipe.networks.recurrent import Core
from rlpipe.training.env_runner import EnvRunner
from rlpipe.training.gpu_learner import GpuLearner
from rlpipe.training.learner import Learner
from rlpipe.training.modules import algorithm_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
R2D2 = compose(["algorithm=r2d2", "algorithm.sequence_length=6", "algorithm.batch_size=8"])[0]["algorithm"]
ALGORITHMS = {
    "apex_dqn": {"max_grad_norm": 0.1, "target_update_every": 3},
    "rmsprop": {"optimizer": "rmsprop", "optimizer_eps": 1e-2},
    "r2d2": R2D2,
    "gru": R2D2 | {"core": "gru"},
    "apex_dpg": DPG,
    "ppo": PPO,
}


def samples_of(name):
    env = gym_env("Pendulum-v1" if name == "apex_dpg" else "CartPole-v1", max_episode_steps=7)
    job = make_job(algorithm=ALGORITHMS[name], env=env, cluster={"num_envs_per_env_runner": 4})
    algorithm, runner = algorithm_of(job), EnvRunner(job, 0)
    feed = algorithm.make_feed(job.config, Group(), 0)
    for _ in range(3):
        feed.add(runner.sample(), lag=0)
    return algorithm, [feed.sample() for _ in range(12)]


@needs_gpu
@pytest.mark.parametrize("name", ALGORITHMS)
def test_graphed_and_late_updates_are_those_of_the_cpu(name):
    algorithm, samples = samples_of(name)
    outcomes = []
    for learner in (Learner(algorithm, 0), fast := GpuLearner(algorithm, 0, "cuda")):
        tally = Tally()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            done = [each for sample in samples for each in learner.submit(sample, tally)] + learner.flush(tally)
        outcomes.append((np.array(done), tally.means(), learner.get_state()))
    assert fast._graph is not None
    (done, means, state), (gpu_done, gpu_means, gpu_state) = outcomes
    np.testing.assert_allclose(gpu_done, done, rtol=1e-3, atol=1e-4)
    assert gpu_means == pytest.approx(means, rel=1e-3, abs=1e-4)
    for key, array in state.items():
        np.testing.assert_allclose(gpu_state[key], array, rtol=1e-2, atol=2e-4, err_msg=key)


@needs_gpu
def test_a_diverged_loss_is_named_by_its_update_before_anything_is_saved():
    algorithm, samples = samples_of("apex_dqn")
    samples[5].batch.reward[0] = np.inf
    learner = GpuLearner(algorithm, 0, "cuda")
    for sample in samples[:6]:
        learner.submit(sample, Tally())
    with pytest.raises(DivergedError, match="at update 6"):
        learner.flush(Tally())


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_burn_in_that_never_reads_the_device_gives_the_same_state(kind):
    core = Core(kind, 3, 4)
    arguments = torch.randn(5, 4, 3), torch.randn(4, 8 if kind == "lstm" else 4), torch.tensor([0, 2, 5, 4])
    torch.testing.assert_close(core._burn_in_by_steps(*arguments), core.burn_in(*arguments))
