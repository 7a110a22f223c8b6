import copy

import numpy as np
import pytest
import torch
from builders import SAC, gym_env, make_job

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.modules import algorithm_of, make_module
from rlpipe.algorithms.reward_unit import grow_unit
from rlpipe.networks.distributions import Squashed
from rlpipe.replay.views import Transitions
from rlpipe.spec.errors import ConfigError

OBS = {"obs": torch.tensor([[1.0, 0, 0], [0, 1, 2]])}
BATCH = Transitions(OBS, torch.zeros(2, 1), torch.tensor([1.0, -2]), torch.tensor([0.5, 0]), OBS)


def built(env_id="Pendulum-v1", **settings):
    algorithm = algorithm_of(make_job(algorithm=SAC | settings, env=gym_env(env_id)))
    return algorithm, make_module(algorithm)


@torch.no_grad()
def flatten(layer, *outputs):
    layer.weight.zero_()
    layer.bias.copy_(torch.tensor(outputs))


def test_the_three_losses(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.5))
    algorithm, module = built()
    target = copy.deepcopy(module)
    for critic, value in ((module.critic, 1), (module.twin, 2), (target.critic, 10), (target.twin, 6)):
        flatten(critic.output, value)
    flatten(module.policy, 0, 0)  # so a draw has the log-probability -0.80371
    flatten(target.policy, 3, -3)  # the next action is the online policy's
    loss = algorithm.loss(module, target, BATCH, torch.tensor([1, 0.5]))  # the targets are 4.20093 and -2
    assert loss.priorities.tolist() == pytest.approx([3.20093, 3])
    assert loss.total.item() == pytest.approx(6.89750 + (-0.40185 - 1) - 0.69315 * 1.80371, abs=1e-4)
    assert loss.metrics["entropy"].item() == pytest.approx(0.80371, abs=1e-5)
    loss.total.backward()
    assert module.temperature.log.grad.item() == pytest.approx(1.80371, abs=1e-5)  # too much entropy: it cools


def test_the_actor_climbs_the_lower_critic_and_moves_neither():
    algorithm, module = built(initial_temperature=1e-9)

    def gradient():
        module.zero_grad()
        algorithm.loss(module, copy.deepcopy(module), BATCH, torch.zeros(2)).total.backward()
        assert not any(p.grad.any() for critic in (module.critic, module.twin) for p in critic.parameters())
        return module.policy.bias.grad.abs().max()

    flatten(module.twin.output, 100)
    assert gradient() > 1e-4
    flatten(module.twin.output, -100)
    assert gradient() < 1e-7


def test_a_larger_reward_unit_leaves_the_temperature_as_it_was():
    algorithm, module = built()
    grow_unit(module, 40)
    assert algorithm.loss(module, module, BATCH, torch.ones(2)).metrics["temperature"].item() == pytest.approx(0.5)


def test_a_draws_log_probability_is_the_policys():
    policy = Squashed(torch.tensor([[0.3, -1.0]] * 9), torch.tensor([-1.0, -0.5]))
    action, log_prob = policy.draw()
    torch.testing.assert_close(log_prob, policy.log_prob(action), atol=1e-3, rtol=0)


def test_runners_draw_from_the_policy_and_evaluations_take_its_mode():
    algorithm, module = built()
    flatten(module.policy, 0.5, np.log(0.2))
    decision = Agent(algorithm, 4000, module=module).decide({"obs": np.zeros((4000, 3), np.float32)})
    raw = np.arctanh(algorithm.explore(decision, np.zeros(4000), np.random.default_rng(0))[0])
    assert (raw.mean(), raw.std(), decision.action[0, 0]) == pytest.approx((0.5, 0.2, 0.46212), abs=0.01)


def test_discrete_actions_and_an_entropy_out_of_reach_are_refused():
    with pytest.raises(ConfigError, match=r"(?s)SAC needs Box actions.*algorithm=ppo"):
        built("CartPole-v1")
    with pytest.raises(ConfigError, match="target_entropy"):
        built(target_entropy=0.7)
