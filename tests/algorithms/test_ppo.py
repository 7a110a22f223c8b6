import dataclasses
import math

import numpy as np
import pytest
import torch
from builders import PPO, agent_of, atari_env, counter_env, gym_env, make_job
from gymnasium.spaces import Box

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of, get_weights, make_module
from rlpipe.learning.loop import LearnerLoop
from rlpipe.networks.moments import Moments
from rlpipe.replay.queue import RolloutQueue
from rlpipe.replay.rollouts import Steps
from rlpipe.runtime.inline import InlineRunners
from rlpipe.spec import metrics
from rlpipe.spec.group import Group


def flat(job, value=0.0, policy=None):
    """A runner whose network gives `value` and `policy` everywhere."""
    runner = EnvRunner(job, 0)
    module = agent_of(runner).module
    module.returns.count.fill_(1)  # as after a first round
    for head, bias in ((module.value, [value]), (module.policy, policy)):
        head.weight.zero_()
        head.bias.copy_(torch.tensor(bias or 0.0))
    return runner


@pytest.mark.parametrize(
    ("env", "advantages"),
    [
        # Rewards 1, 2 and values of 8, with gamma = lambda = 0.5. Errors are -3, then -6, or -2 if it bootstraps.
        (counter_env(length=2), [-3 - 6 / 4, -6, 0, -3]),
        (counter_env(length=9, max_episode_steps=2), [-3 - 2 / 4, -2, 0, -3]),
    ],
    ids=["termination", "time-limit"],
)
def test_advantages_stop_at_an_episodes_end_and_bootstrap_at_a_time_limit_and_a_fragments_end(env, advantages):
    fragment = flat(make_job(algorithm=PPO, env=env, cluster={"rollout_fragment_length": 4}), value=8).sample()
    assert fragment.notes["advantage"][:, 0].tolist() == advantages
    assert fragment.notes["return"][:, 0].tolist() == [8 + a for a in advantages]


def test_discrete_actions_are_drawn_with_the_probability_that_is_noted():
    job = make_job(algorithm=PPO, cluster={"num_envs_per_env_runner": 64, "rollout_fragment_length": 64})
    fragment = flat(job, policy=[0, math.log(3)]).sample()
    assert fragment.action.mean() == pytest.approx(0.75, abs=0.02)
    np.testing.assert_allclose(np.exp(fragment.notes["log_prob"]), 0.25 + 0.5 * fragment.action, rtol=1e-5)


def test_continuous_actions_are_stored_as_drawn_and_reach_the_environment_within_its_bounds():
    taken = []
    job = make_job(algorithm=PPO, env=gym_env("builders:AnySpaces-v0", action_space=Box(2, 6, (1, 2))))
    runner = flat(job, policy=[0.9, 0])
    runner.source.own_env.unwrapped.taken = taken
    fragment = runner.sample()
    density = torch.distributions.Normal(torch.tensor([0.9, 0]), 0.5).log_prob(torch.from_numpy(fragment.action))
    np.testing.assert_allclose(fragment.notes["log_prob"], density.sum(-1), rtol=1e-5)
    assert fragment.action.max() > 1
    np.testing.assert_allclose(taken, (4 + 2 * fragment.action).clip(2, 6), rtol=1e-6)


@pytest.mark.parametrize(
    ("clip_param", "policy_loss", "slopes"),
    [
        (0.2, -(1.2 * 1 + 2 * -1 + 0.5 * 2 + 0.8 * -2) / 4, [0, -2, 1, 0]),
        (None, -math.log(0.5) * (1 - 1 + 0.5 * 2 - 0.5 * 2) / 4, [1, -1, 1, -1]),
    ],
)
def test_the_loss_by_hand(clip_param, policy_loss, slopes):
    job = make_job(algorithm=PPO | {"clip_param": clip_param})
    module = agent_of(flat(job, value=1)).module.requires_grad_(True)
    notes = {  # the ratios are 2, 2, 0.5 and 0.5
        "log_prob": torch.tensor([0.25, 0.25, 1, 1]).log(),
        "advantage": torch.tensor([1.0, -1, 2, -2]),
        "return": torch.tensor([1.0, 1, 3, 5]),
    }
    batch = Steps({"obs": torch.zeros(4, 2)}, torch.tensor([0, 1, 0, 1]), notes)
    loss = algorithm_of(job).loss(module, module, batch, torch.ones(4))
    assert loss.total.item() == pytest.approx(policy_loss + 0.5 * (4 + 16) / 4 - 0.1 * math.log(2))
    loss.total.backward()  # the first logit raises the log-probability of action 0 by a half, and lowers action 1's
    assert module.policy.bias.grad[0].item() == pytest.approx(-np.dot(slopes, [0.5, -0.5, 0.5, -0.5]) / 4)


def test_moments_are_those_of_all_that_they_saw():
    moments, data = Moments((2,)), torch.tensor([[1e3, 5], [1002, 5], [1004, 5], [1010, 5]])
    for part in data.split([1, 3]):
        moments.update(part, Group())
    assert moments.mean.tolist() == [1004, 5]
    assert moments.std.tolist() == pytest.approx([14**0.5, 0], abs=1e-5)


def test_a_new_scale_of_returns_keeps_the_values_differences_and_moves_their_mean_to_the_returns():
    algorithm = algorithm_of(make_job(algorithm=PPO | {"normalize_observations": False}))
    module, obs = make_module(algorithm), {"obs": torch.randn(3, 2)}

    def values_after(returns):
        notes = {"return": torch.tensor(returns), "advantage": torch.zeros(3)}
        algorithm.begin_round(module, Steps(obs, torch.zeros(3), notes), Group())
        return (module(obs)[1] * module.returns.std + module.returns.mean).tolist()

    before, after = values_after([0.0, 1, 2]), values_after([50.0, 70, 300])
    assert np.mean(before) == pytest.approx(1)
    assert np.subtract(after, before).tolist() == pytest.approx([140 - 1] * 3)
    assert module.returns.mean == pytest.approx(70.5)


def test_the_observations_moments_come_from_all_runners_and_go_back_to_each():
    two = {"cluster": {"num_env_runners": 2}, "stop": {"env_steps": 16}, "network": {"normalize": True}}
    job = make_job(algorithm=PPO, env=counter_env(length=99), **two)
    source = InlineRunners(job)
    loop = LearnerLoop(job, source)
    loop.advance(np.inf)
    name = "value_encoder.branches.0."
    saved = loop.checkpoint().weights
    assert (saved[name + "seen"][0, 0], saved[name + "shift"].tolist()) == (16, [0, 3.5])
    for runner in source.runners:
        source.receive(0, loop._weights, room=1)
        assert get_weights(agent_of(runner).module)[name + "shift"].tolist() == [0, 3.5]


def test_each_epoch_trains_once_on_every_step_and_on_no_final_row():
    queue = RolloutQueue(fragments=2, minibatches=3, epochs=2, max_lag=0, seed=0)
    runner = EnvRunner(make_job(algorithm=PPO, env=counter_env(length=3)), 0)
    for _ in range(2):
        assert not queue.may_train([queue.status()])
        queue.add(runner.sample(), lag=0)
    for epoch in range(2):
        samples = [queue.sample() for _ in range(3)]
        seen = sorted(row for sample in samples for row in sample.batch.obs["obs"].tolist())
        assert seen == [[episode, step] for episode in range(4) for step in range(3)]
        assert [sample.whole_round is not None for sample in samples] == [epoch == 0, False, False]
    assert not queue.may_train([queue.status()])


def minibatches_of_a_round(fragment, steps, minibatches, epochs):
    """The rows in each, from a fragment of 2,048 numbered rows, of which the first `steps` are not final."""
    number = np.arange(2048).reshape(-1, 1)
    queue = RolloutQueue(fragments=1, minibatches=minibatches, epochs=epochs, max_lag=0, seed=steps)
    queue.add(dataclasses.replace(fragment, obs={}, notes={}, action=number, final=number >= steps), lag=0)
    batches = []
    while queue.may_train([queue.status()]):
        batches.append(queue.sample().batch.action.numpy())
    return batches


def test_minibatches_keep_to_a_few_sizes_while_the_number_of_steps_drifts():
    fragment, sizes = EnvRunner(make_job(algorithm=PPO), 0).sample(), set()
    for steps in range(1920, 2049):  # episodes of 15 steps or more
        batches = minibatches_of_a_round(fragment, steps, minibatches=8, epochs=4)
        uses = np.bincount(np.concatenate(batches))
        assert (len(batches), len(uses)) == (32, steps)
        assert set(uses) in ({4}, {3, 4}, {4, 5}) and uses.mean() == pytest.approx(4, rel=0.02)
        sizes |= set(map(len, batches))
    assert sizes == {240, 248, 256}


def test_a_learner_with_hardly_any_steps_makes_as_many_updates_as_the_others():
    batches = minibatches_of_a_round(EnvRunner(make_job(algorithm=PPO), 0).sample(), 3, minibatches=8, epochs=3)
    assert list(map(len, batches)) == [1] * 24 and np.bincount(np.concatenate(batches)).tolist() == [8, 8, 8]


def test_the_queue_is_bounded_and_refuses_a_fragment_that_would_be_too_old_at_its_turn():
    queue = RolloutQueue(fragments=1, minibatches=3, epochs=2, max_lag=1, seed=0)
    fragment = EnvRunner(make_job(algorithm=PPO), 0).sample()
    steps = [(queue.add(fragment, lag), queue.room) for lag in (7, 6, 6, 0, 0)]
    assert steps == [(False, 2), (True, 1), (False, 1), (True, 0), (False, 0)]


def test_frame_stacks_travel_whole():
    job = make_job(algorithm=PPO, env=atari_env("pong"), stop={"env_steps": 8})
    progress = LearnerLoop(job, InlineRunners(job)).advance(np.inf)
    assert progress.counters.trained_steps == 2 * 8 and math.isfinite(progress.tally.means()[metrics.LOSS])
