import copy

import numpy as np
import pytest
import torch
from builders import DPG, agent_of, every_item, gym_env, make_job
from gymnasium.spaces import Box

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of, make_module
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.views import Transitions
from rlpipe.sources.spaces import describe_spaces
from rlpipe.spec.fragment import NO_ITEM

OBS = {"obs": torch.tensor([[1.0, 0, 0], [0, 1, 2]])}
BATCH = Transitions(OBS, torch.zeros(2, 1), torch.tensor([1.0, -2]), torch.tensor([0.5, 0]), OBS)


def built(**settings):
    job = make_job(algorithm=DPG | settings, env=gym_env("Pendulum-v1", max_episode_steps=5))
    algorithm = algorithm_of(job)
    return job, algorithm, make_module(algorithm)


@torch.no_grad()
def flatten(critic, value):
    critic.output.weight.zero_()
    critic.output.bias.fill_(value)


def test_actions_span_any_finite_bounds():
    space = Box(np.array([[-1, 10], [0, 3]]), np.array([[5, 11], [1e6, 3]]), dtype=np.float64)
    decoded = describe_spaces(Box(0, 1, (1,)), space).actions.decode(np.float32([[-1, 1, 0, 1], [0.5, 9, -9, 0]]))
    assert decoded.tolist() == [[[-1, 11], [5e5, 3]], [[3.5, 11], [0, 3]]]
    assert all(action in space for action in decoded)


def test_both_critics_learn_from_the_lower_target():
    _, algorithm, module = built(twin_q=True)
    target = copy.deepcopy(module)
    for critic, value in ((module.critic, 1), (module.twin, 2), (target.critic, 10), (target.twin, 6)):
        flatten(critic, value)
    loss = algorithm.loss(module, target, BATCH, torch.tensor([1, 0.5]))  # the targets are 4 and -2
    assert loss.priorities.tolist() == [3, 3]
    assert loss.total.item() == pytest.approx((9 + 4 + 0.5 * (9 + 16)) / 4 - 1)


def test_the_actor_climbs_the_critic_and_does_not_move_it():
    _, algorithm, module = built()
    algorithm.loss(module, copy.deepcopy(module), BATCH, torch.zeros(2)).total.backward()
    assert not any(parameter.grad.any() for parameter in module.critic.parameters())
    with torch.no_grad():
        before = module.critic(OBS, module(OBS).tanh()).mean()
        module.policy.bias -= module.policy.bias.grad
        assert module.critic(OBS, module(OBS).tanh()).mean() > before


def test_the_target_trails_by_tau():
    _, algorithm, module = built(tau=0.25)
    target = copy.deepcopy(module)
    flatten(module.critic, 9)
    flatten(target.critic, 1)
    algorithm.update_target(module, target, 1)
    assert target.critic.output.bias.item() == 3


def test_the_runners_first_priorities_equal_the_learners_on_equal_weights():
    job, algorithm, _ = built()
    runner, replay = EnvRunner(job, 0), ReplayBuffer(job.spec, job.config.replay, algorithm.view(), 0)
    module = copy.deepcopy(agent_of(runner).module)
    for each in (module, agent_of(runner).module):
        each.reward_unit.fill_(4)
    fragments = [runner.sample() for _ in range(3)]
    for fragment in fragments:
        replay.add(fragment)
    sample = every_item(replay)
    first = np.concatenate([fragment.priority[fragment.priority != NO_ITEM] for fragment in fragments])
    learners = algorithm.loss(module, module, sample.batch, torch.from_numpy(sample.weights)).priorities
    np.testing.assert_allclose(first, learners.detach(), rtol=1e-4)
