"""PPO with a core, and IMPALA, from the runner to the loss."""

import math

import numpy as np
import pytest
import torch
from builders import PPO, agent_of, counter_env, gym_env, make_job
from gymnasium import spaces
from running import train

import rlpipe
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.learning.feeds import make_feed
from rlpipe.networks.choices import FORBIDDEN
from rlpipe.networks.distributions import policy_over
from rlpipe.replay.rollouts import Rollouts
from rlpipe.spec.group import Group

IMPALA = PPO | {"_target_": "rlpipe.algorithms.impala.IMPALA", "clip_param": None, "max_policy_lag": None}
MIXED = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])


class OwnModule(rlpipe.PPO):
    def make_module(self):
        return torch.nn.Linear(1, 1)


def runner_and_module(job):
    runner = EnvRunner(job, 0)
    module = agent_of(runner).module
    module.returns.count.fill_(1)  # as after a first round
    return runner, module


@pytest.mark.parametrize(
    ("core", "actions"),
    [
        *((core, spaces.Discrete(3)) for core in ("lstm", "gru", "lru", {"_target_": "own_parts.Leaky"})),
        *(("lru", actions) for actions in (spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3]), MIXED)),
    ],
    ids=str,
)
def test_with_equal_weights_the_learners_unroll_gives_what_the_runner_saw(core, actions):
    env = gym_env("builders:AnySpaces-v0", action_space=actions, max_episode_steps=5)
    job = make_job(algorithm=PPO | {"core": core, "core_size": 8}, env=env, cluster={"num_envs_per_env_runner": 2})
    runner, module = runner_and_module(job)
    module.policy.weight.mul_(100)
    for _ in range(4):  # episodes start at the top of a fragment, within one, and in the one before
        batch = Rollouts.of([runner.sample()])
        output, value = module.unroll(batch)
        log_prob = policy_over(job.spec.actions, output, module.log_std).log_prob(batch.action)
        torch.testing.assert_close(log_prob, batch.notes["log_prob"], atol=1e-5, rtol=0)
        torch.testing.assert_close(value, batch.notes["return"] - batch.notes["advantage"], atol=1e-5, rtol=0)
    assert not module.unroll(Rollouts(**vars(batch) | {"first": batch.first & False}))[1].allclose(value)


def test_a_recurrent_policy_and_its_unroll_obey_the_mask():
    mask = spaces.Box(np.int8([1, 0, 0]), np.int8([1, 1, 1]), dtype=np.int8)
    observations = spaces.Dict(place=spaces.Discrete(4), action_mask=mask)
    env = gym_env("builders:AnySpaces-v0", observation_space=observations, action_space=spaces.Discrete(3))
    job = make_job(algorithm=PPO | {"core": "gru"}, env=env | {"action_mask": "auto"})
    runner, module = runner_and_module(job)
    batch = Rollouts.of([runner.sample() for _ in range(4)])
    allowed = batch.obs[job.spec.action_mask] > 0
    assert not allowed.all() and allowed.gather(-1, batch.action[..., None]).all()
    assert torch.equal(module.unroll(batch)[0] > FORBIDDEN, allowed)


@pytest.mark.parametrize(
    ("algorithm", "env", "errors", "advantages"),
    [
        # Rewards 1, 2 and values of 8, with gamma = lambda = 0.5: errors of -3, then -6, or -2 if it bootstraps.
        (PPO | {"core": "lru", "clip_param": None}, counter_env(length=2), [-4.5, -6, -3], [-4.5, -6, -3]),
        # V-trace weighs each error, and each step of a trace, by the ratio of a half.
        (IMPALA, counter_env(length=2), [(-3 - 3 / 4) / 2, -3, -1.5], [-3 - 3 / 4, -6, -3]),
        (IMPALA, counter_env(length=9, max_episode_steps=2), [(-3 - 1 / 4) / 2, -1, -1.5], [-3 - 1 / 4, -2, -3]),
    ],
    ids=["a2c", "impala", "impala at a time limit"],
)
def test_the_loss_by_hand_leaves_out_an_episodes_last_observation(algorithm, env, errors, advantages):
    job = make_job(algorithm=algorithm, env=env, cluster={"rollout_fragment_length": 4})
    runner, module = runner_and_module(job)
    for parameter in (module.value.weight, module.policy.weight):
        parameter.zero_()
    module.value.bias.fill_(8)
    batch = Rollouts.of([runner.sample()])
    batch.notes["log_prob"].zero_()  # as if the runner had been sure of actions that now have a chance of a half
    loss = algorithm_of(job).loss(module, module, batch, torch.ones(1))
    assert loss.count == 3
    assert loss.metrics["vf_loss"].item() == pytest.approx(np.square(errors).mean())
    assert loss.metrics["policy_loss"].item() == pytest.approx(-0.5 * math.log(0.5) * np.mean(advantages))


def test_impala_trains_on_one_runners_fragment_however_old_while_the_others_are_silent():
    job = make_job(algorithm=IMPALA, cluster={"num_env_runners": 8})
    feed = make_feed(algorithm_of(job), job.config, Group(), 0)
    assert feed.add(EnvRunner(job, 0).sample(), lag=1000)
    assert feed.room is None and feed.may_train([feed.status()])
    assert feed.add(EnvRunner(job, 0).sample(), lag=1000) and feed.room == 0  # as while other learners have none


@pytest.mark.parametrize(("runners_chance", "moves"), [(0.5, True), (0.25, False)])
def test_by_default_an_old_fragment_pushes_impalas_policy_no_further_than_the_clip(runners_chance, moves):
    job = prepare(*compose(["algorithm=impala", "algorithm.entropy_coeff=0"]), print, on_this_machine=False)
    runner, module = runner_and_module(job)
    for parameter in (*module.value.parameters(), *module.policy.parameters()):
        parameter.zero_().requires_grad_()  # so each action has a chance of a half, and an advantage
    batch = Rollouts.of([runner.sample()])
    batch.notes["log_prob"].fill_(math.log(runners_chance))
    algorithm_of(job).loss(module, module, batch, torch.ones(1)).total.backward()
    assert module.policy.weight.grad.any() == moves


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm=impala algorithm.core={_target_:own_parts.Wide}", "returned outputs and a state of shapes"),
        (f"algorithm=ppo algorithm.core=gru algorithm._target_={__name__}.OwnModule", "would ignore algorithm.core"),
    ],
)
def test_a_core_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        train(*overrides.split())
