"""Updates that a thread of their own launches, against those that the loop launches itself."""

import threading

import numpy as np
import pytest
from builders import R2D2_SETTINGS, gym_env, make_job

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.learning import trainee
from rlpipe.learning.feeds import make_feed
from rlpipe.learning.gpu_learner import GpuLearner
from rlpipe.learning.learner import Learner
from rlpipe.learning.loop import LearnerLoop
from rlpipe.learning.updates import ThreadedUpdates, Updates
from rlpipe.runtime.inline import InlineRunners
from rlpipe.spec.errors import DivergedError
from rlpipe.spec.group import Group
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.metrics import Tally

FALLING = {"lr": [[0, 1e-2], [300, 1e-4]], "advantage_learning": [[0, 0.1], [300, 0.9]], "target_update_every": 7}


class LateLearner(GpuLearner):
    """All of the GPU's learner that is no call to CUDA."""

    class Event:
        def wait(self):
            pass

        synchronize = wait

    def __init__(self, algorithm, seed):
        super().__init__(algorithm, seed, "cpu", graphs=False)

    def _new_stream(self):
        return None

    def _mark(self):
        return self.Event()

    def _upload(self, tensor):
        return tensor.clone()


def on_a_gpu(algorithm, seed):
    return GpuLearner(algorithm, seed, "cuda")


def job_and_samples(algorithm, count=30):
    job = make_job(algorithm=algorithm, env=gym_env("CartPole-v1"), cluster={"num_envs_per_env_runner": 4})
    feed, runner = make_feed(algorithm_of(job), job.config, Group(), 0), EnvRunner(job, 0)
    for _ in range(3):
        feed.add(runner.sample(), lag=0)
    return job, [feed.sample() for _ in range(count)]


def outcome(updates, learner, samples):
    tally, done, published = Tally(), [], {}
    for number, sample in enumerate(samples):
        updates.algorithm.run_clock.set(10 * number, updates.count)
        done += updates.submit(sample, tally)
        assert updates.count == number + 1
        version, fetch = updates.for_runners()
        published[version] = {name: array.copy() for name, array in fetch().items()}
        done += updates.flush(tally) if number == 11 else []
    done += updates.flush(tally)
    return np.array(done), tally.means(), learner.get_state(), published


@pytest.mark.parametrize("make", [Learner, LateLearner, pytest.param(on_a_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("algorithm", [FALLING, R2D2_SETTINGS], ids=["schedules", "r2d2"])
def test_the_thread_makes_the_same_updates_and_publishes_whole_versions(make, algorithm):
    job, samples = job_and_samples(algorithm)
    plain, fast = Learner(algorithm_of(job), 0), make(algorithm_of(job), 0)
    expected = outcome(Updates(plain), plain, samples)
    found = outcome(ThreadedUpdates(fast, algorithm_of(job)), fast, samples)
    close = {"rtol": 1e-2, "atol": 1e-3} if make is on_a_gpu else {"rtol": 1e-5, "atol": 1e-6}
    np.testing.assert_allclose(found[0], expected[0], **close)
    assert found[1] == pytest.approx(expected[1], rel=close["rtol"], abs=close["atol"])
    assert list(found[3]) == [*range(1, 9), 12, 16]
    for ours, theirs in [(found[2], expected[2]), *((found[3][n], expected[3][n]) for n in found[3])]:
        for name, array in theirs.items():
            np.testing.assert_allclose(ours[name], array, err_msg=name, **close)


def test_the_loop_goes_on_while_an_update_is_held_up():
    job, samples = job_and_samples({}, 18)
    learner, released = Learner(algorithm_of(job), 0), threading.Event()
    updates, update = ThreadedUpdates(learner, algorithm_of(job)), learner.update
    for sample in samples[:8]:
        updates.submit(sample, Tally())
    learner.update = lambda *arguments: released.wait(60) and update(*arguments)
    assert [updates.submit(sample, Tally()) for sample in samples[8:]] == [[]] * 10
    assert (updates.count, learner.updates, updates.for_runners()[0]) == (18, 8, 8)
    assert updates.pause(Tally()) == []
    released.set()
    assert len(updates.flush(Tally())) == 10


@pytest.mark.parametrize("make", [Learner, LateLearner])
def test_a_diverged_update_is_named_before_anything_can_be_saved(make):
    job, samples = job_and_samples({}, 12)
    samples[10].batch.reward[0] = np.inf
    updates = ThreadedUpdates(make(algorithm_of(job), 0), algorithm_of(job))
    for sample in samples:
        updates.submit(sample, Tally())
    with pytest.raises(DivergedError, match="at update 11"):
        updates.flush(Tally())


def test_values_without_a_unit_never_make_the_loop_wait_for_one():
    job = make_job(algorithm=R2D2_SETTINGS, env=gym_env("CartPole-v1"), stop={"env_steps": 200})
    (loop := LearnerLoop(job, InlineRunners(job))).advance(np.inf)
    learner = loop.trainees[SOLE].learner
    assert learner.updates > 1 and learner.scales.is_calibrated and not learner.scales.is_due(200)


def test_a_threaded_loop_holds_its_ratio_learns_the_true_values_and_resumes(monkeypatch):
    monkeypatch.setattr(trainee, "_make_learner", lambda job, algorithm, group: LateLearner(algorithm, 0))
    monkeypatch.setattr(
        trainee, "_make_updates", lambda job, learner, is_alone: ThreadedUpdates(learner, algorithm_of(job))
    )
    job = make_job(
        env=gym_env("builders:Bandit-v0", shortest=1, longest=1),
        algorithm={"lr": 1e-2, "epsilon_base": 1, "normalize_rewards": True},
        network={"normalize": True},
        replay={"samples_per_insert": 4},
        stop={"env_steps": 432},
    )
    loop = LearnerLoop(job, InlineRunners(job))
    progress = loop.advance(np.inf)
    learner, feed = loop.trainees[SOLE].learner, loop.trainees[SOLE].feed
    assert (progress.counters.env_steps, progress.counters.updates, learner.updates) == (432, 200, 200)
    values = learner.module(feed.sample().batch.obs)[0]
    assert values.tolist() == pytest.approx([0, 1], abs=0.02)
    resumed = LearnerLoop(job, InlineRunners(job))
    resumed.restore(loop.checkpoint())
    assert resumed.advance(np.inf).counters.updates == 200
