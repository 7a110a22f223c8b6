import numpy as np
import pytest
import torch
from builders import DPG, R2D2_SETTINGS, constant_q, gym_env, make_job
from gymnasium.spaces import Box, Dict, Discrete

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of, get_weights, set_weights
from rlpipe.algorithms.q_learning import is_current
from rlpipe.learning.feeds import make_feed
from rlpipe.learning.learner import Learner
from rlpipe.replay.buffer import ReplayBuffer, Sample
from rlpipe.replay.views import Transitions
from rlpipe.spec import metrics
from rlpipe.spec.errors import DivergedError
from rlpipe.spec.group import Group
from rlpipe.spec.reports import Counters, Snapshot


def make_learner(**settings):
    """Online values [1, 2] and target values [30, 10], so that double Q prices every next state at 10."""
    algorithm = algorithm_of(make_job(algorithm={"dueling": False} | settings))
    learner = Learner(algorithm, 0, weights=constant_q(algorithm, [1, 2]))
    set_weights(learner.target, constant_q(algorithm, [30, 10]))
    return learner


def make_sample(reward=(0.0, 1.0, -2.0)):
    """Under `make_learner` the errors are 5 - 1 = 4, 3.5 - 2 = 1.5 and -2 - 1 = -3."""
    obs = {"obs": torch.zeros(3, 2)}
    batch = Transitions(obs, torch.tensor([0, 1, 0]), torch.tensor(reward), torch.tensor([0.5, 0.25, 0]), obs)
    return Sample(np.arange(3), np.array([1, 0.5, 0.25], np.float32), batch)


def same(a, b):
    return all(np.array_equal(a[name], b[name]) for name in a | b)


@pytest.mark.parametrize(
    ("huber_delta", "loss"), [(None, (8 + 1.125 / 2 + 4.5 / 4) / 3), (1, (3.5 + 1 / 2 + 2.5 / 4) / 3)]
)
def test_the_loss_pairs_each_error_with_its_own_importance_weight(huber_delta, loss):
    tally = metrics.Tally()
    priorities = make_learner(huber_delta=huber_delta).update(make_sample(), tally)
    assert tally.means()[metrics.LOSS] == pytest.approx(loss)
    assert priorities.tolist() == [4, 1.5, 3]


@pytest.mark.parametrize(("limit", "scale"), [(None, 1), (10, 1), (0.1, 0.1 / np.hypot(3.25 / 3, 0.25))])
def test_the_gradient_skips_the_target_and_is_clipped_by_its_norm(limit, scale):
    # With so large an epsilon, RMSProp is plain gradient descent at a rate of 1.
    learner, tally = make_learner(optimizer="rmsprop", optimizer_eps=1e12, lr=1e6, max_grad_norm=limit), metrics.Tally()
    learner.update(make_sample(), tally)
    descent = np.array([4 - 3 / 4, 1.5 / 2]) / 3
    assert learner.module({"obs": torch.zeros(1, 2)})[0].tolist() == pytest.approx([1, 2] + scale * descent)
    assert tally.means()[metrics.GRAD_NORM] == pytest.approx(np.hypot(*descent))


@pytest.mark.parametrize("settings", [{}, R2D2_SETTINGS], ids=["apex", "r2d2"])
def test_a_target_that_is_copied_at_every_update_is_left_out_to_the_same_result(settings):
    job = make_job(algorithm=settings | {"target_update_every": 1, "advantage_learning": 0.5})
    with_target, feed = algorithm_of(job), make_feed(algorithm_of(job), job.config, Group(), 0)
    with_target.update_target = lambda module, target, updates: target.load_state_dict(module.state_dict())
    lean, full, runner = Learner(algorithm_of(job), 0), Learner(with_target, 0), EnvRunner(job, 0)
    for _ in range(5):
        feed.add(runner.sample(), lag=0)
        sample = feed.sample()
        np.testing.assert_allclose(*(each.update(sample, metrics.Tally()) for each in (lean, full)), atol=1e-5)
    assert is_current(lean.target) and not is_current(full.target)

    resumed = Learner(with_target, 1)
    resumed.set_state(Snapshot(Counters(), lean.get_policy(), lean.get_state()), is_blank=False)
    assert same(get_weights(resumed.target), lean.get_weights())


@pytest.mark.parametrize(
    "own", [{"algorithm": {"_target_": "own_parts.Decaying"}}, {"network": {"_target_": "own_parts.Normalising"}}]
)
def test_a_users_code_always_gets_a_frozen_target(own):
    job = make_job(**own | {"algorithm": own.get("algorithm", {}) | {"target_update_every": 1}})
    assert not any(parameter.requires_grad for parameter in Learner(algorithm_of(job), 0).target.parameters())


def test_the_target_starts_as_a_copy_and_is_copied_again_on_schedule():
    learner = Learner(algorithm_of(make_job(algorithm={"target_update_every": 3})), 0)
    in_step = []
    for _ in range(7):
        in_step.append(same(learner.get_weights(), get_weights(learner.target)))
        learner.update(make_sample(), metrics.Tally())
    assert in_step == [True, False, False, True, False, False, True]


@pytest.mark.parametrize(
    ("algorithm", "env", "in_step"),
    [({"target_update_every": 2}, "CartPole-v1", [False, True, False]), (DPG, "Pendulum-v1", [True] * 3)],
)
def test_the_target_drops_nothing_out_and_its_running_statistics_move_with_its_weights(algorithm, env, in_step):
    job = make_job(algorithm=algorithm, env=gym_env(env), network={"_target_": "own_parts.Normalising"})
    learner, feed = Learner(algorithm_of(job), 0), make_feed(algorithm_of(job), job.config, Group(), 0)
    feed.add(EnvRunner(job, 0).sample(), lag=0)
    for expected in in_step:
        learner.update(sample := feed.sample(), metrics.Tally())
        assert all(map(torch.equal, learner.target.buffers(), learner.module.buffers())) == expected
    assert learner.module.training
    assert torch.equal(learner.target(sample.batch.obs), learner.target(sample.batch.obs))


@pytest.mark.parametrize("largest", [400, 0.01])
def test_without_first_priorities_a_new_item_gets_the_largest_so_far_also_after_a_resume(largest):
    job = make_job(algorithm={"_target_": "own_parts.Unrated"})
    runner, (feed, resumed) = EnvRunner(job, 0), (make_feed(algorithm_of(job), job.config, Group(), 0) for _ in "ab")
    feed.add(runner.sample(), lag=0)
    assert set(feed.buffer.tree.leaves) == {0, 1}
    for priority in (largest, largest / 4):
        feed.update_priorities(np.array([0]), np.array([priority]))
    resumed.load([feed.save(None)], None)
    fragment = runner.sample()
    for each, newest in [(feed, 10), (resumed, 2)]:
        each.add(fragment, lag=0)
        assert each.buffer.tree.leaves[newest] == pytest.approx(largest**0.5)


def test_weights_once_taken_do_not_follow_later_updates():
    learner = make_learner()
    taken = learner.get_weights()
    learner.update(make_sample(), metrics.Tally())
    assert same(taken, constant_q(learner.algorithm, [1, 2]))
    assert not same(taken, learner.get_weights())


def test_the_seed_alone_decides_the_first_weights():
    algorithm, callers_state = algorithm_of(make_job()), torch.get_rng_state()
    first, again, other = (Learner(algorithm, seed).get_weights() for seed in (1, 1, 2))
    assert same(first, again) and not same(first, other)
    assert torch.equal(torch.get_rng_state(), callers_state)


@pytest.mark.parametrize("reward", [np.nan, np.inf, 1e30])
def test_a_diverged_loss_raises_and_leaves_the_weights_as_they_were(reward):
    learner = make_learner()
    with pytest.raises(DivergedError, match="diverged at update 1 .*\nTry a lower algorithm.lr"):
        learner.update(make_sample((0.0, reward, 0.0)), metrics.Tally())
    assert learner.updates == 0
    assert same(learner.get_weights(), constant_q(learner.algorithm, [1, 2]))


def test_weights_that_are_not_finite_are_never_handed_out():
    algorithm = algorithm_of(make_job())
    with pytest.raises(DivergedError, match="weights are NaN"):
        Learner(algorithm, 0, weights=constant_q(algorithm, [np.inf, 0])).get_weights()


@pytest.mark.gpu
def test_updates_on_cuda_match_those_on_the_cpu():
    space = Dict(eye=Box(0, 255, (10, 10, 3), np.uint8), room=Discrete(3), speed=Box(-5, 5, (2,)))
    job = make_job(env=gym_env("builders:AnySpaces-v0", observation_space=space))
    algorithm = algorithm_of(job)
    replay = ReplayBuffer(job.spec, job.config.replay, algorithm.view(), 0)
    replay.add(EnvRunner(job, 0).sample())
    sample, cpu, cuda = replay.sample(8), Learner(algorithm, 0), Learner(algorithm, 0, "cuda")
    assert next(cuda.module.parameters()).is_cuda
    for _ in range(2):
        # Loose, since cuDNN convolves in TF32.
        assert cuda.update(sample, metrics.Tally()) == pytest.approx(cpu.update(sample, metrics.Tally()), abs=0.02)
    assert cuda.get_state().keys() == cpu.get_state().keys()


def test_a_network_with_dropout_always_takes_its_targets_from_the_frozen_copy():
    job = make_job(algorithm={"target_update_every": 1}, network={"_target_": "own_parts.Normalising"})
    learner = Learner(algorithm_of(job), 0)
    learner.algorithm.update_target(learner.module, learner.target, 1)
    assert not is_current(learner.target)
