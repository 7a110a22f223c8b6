"""Action masks: each place that could forget one, and whole runs in which an illegal action raises."""

import dataclasses
import math

import numpy as np
import pytest
import small
import torch
from builders import PPO, R2D2_SETTINGS, constant_q, make_job
from running import train

import rlpipe
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of, get_weights, make_module, set_weights
from rlpipe.config.from_python import compose_from_python
from rlpipe.config.preflight import prepare
from rlpipe.learning.feeds import make_feed
from rlpipe.networks.layers import QHead
from rlpipe.runtime.evaluators import make_evaluator
from rlpipe.runtime.redis.validator import Validator
from rlpipe.spec.fragment import Weights
from rlpipe.spec.group import Group
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.objects import as_targets
from rlpipe.spec.reports import Counters, EvaluationRequest, Snapshot

MASKED = {"id": None, "_target_": "small.Masked", "action_mask": "auto", "max_restarts": 0}
Q = [1, 2, 30, 40]  # a cue of 0 rules out the third action, and a cue of 1 the fourth


def masked_job(**algorithm):
    return make_job(env=MASKED, algorithm={"dueling": False} | algorithm, cluster={"num_envs_per_env_runner": 64})


def module_with(algorithm, q):
    set_weights(module := make_module(algorithm), constant_q(algorithm, q) | {
        name: array for name, array in get_weights(module).items() if name == "reward_unit"
    })  # fmt: skip
    return module


def test_random_actions_are_uniform_over_the_legal_ones_and_first_priorities_use_the_legal_maximum():
    job = masked_job(epsilon_base=1, n_step=1)
    fragment = EnvRunner(job, 0).sample(Weights(0, constant_q(algorithm_of(job), Q)))
    cue, action = fragment.obs["obs/observations"].argmax(-1), fragment.action
    assert np.bincount(action[cue == 1], minlength=4) / np.sum(cue == 1) == pytest.approx([1 / 3] * 3 + [0], abs=0.08)
    expected = np.abs(fragment.reward[:-1] + 0.5 * np.where(cue[1:], 30, 40) - np.take(Q, action[:-1]))
    np.testing.assert_allclose(fragment.priority[1:], expected)


def test_the_target_takes_the_next_steps_mask_and_an_empty_one_gives_no_nan():
    algorithm = algorithm_of(masked_job())
    masks = torch.tensor([[1, 1, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]], dtype=torch.float32)
    obs = {"obs/observations": torch.zeros(3, 2), "obs/action_mask": torch.ones(3, 4)}
    ones = torch.ones(3)
    batch = rlpipe.Transitions(obs, torch.zeros(3).long(), 0 * ones, ones / 2, obs | {"obs/action_mask": masks})
    loss = algorithm.loss(module_with(algorithm, Q), module_with(algorithm, [100, 200, 300, 400]), batch, ones)
    assert loss.priorities.tolist() == [150 - 1, 50 - 1, 200 - 1]


def test_r2d2_bootstraps_from_the_legal_maximum_of_each_row():
    job = masked_job(**R2D2_SETTINGS | {"n_step": 1, "value_rescaling": False, "dueling": False, "priority_eta": 1})
    algorithm, runner = algorithm_of(job), EnvRunner(job, 0)
    module, feed = module_with(algorithm, Q), make_feed(algorithm, job.config, Group(), 0)
    feed.add(runner.sample(Weights(0, get_weights(module))), lag=0)
    batch = feed.sample().batch
    cue = batch.obs["obs/observations"][3:].argmax(-1)
    errors = batch.reward[:4] + 0.5 * torch.where(cue[1:] == 1, 30, 40) - torch.tensor(Q)[batch.action[:4]]
    assert algorithm.loss(module, module, batch, torch.ones(8)).priorities.tolist() == errors.abs().amax(0).tolist()


def test_the_dueling_mean_is_over_the_legal_actions():
    head = QHead(1, 3, [], dueling=True, layer_norm=False).requires_grad_(False)
    head.output0.bias.copy_(torch.tensor([1.0, 3, 500, 10]))
    assert head(torch.zeros(1), torch.tensor([True, True, False]))[:2].tolist() == [9, 11]


def test_ppos_probabilities_and_entropy_are_over_the_legal_actions():
    job = make_job(env=MASKED, algorithm=PPO, cluster={"num_envs_per_env_runner": 4})
    algorithm = algorithm_of(job)
    module, feed = make_module(algorithm), make_feed(algorithm, job.config, Group(), 0)
    module.policy.weight.data.zero_()
    feed.add(EnvRunner(job, 0).sample(Weights(0, get_weights(module))), lag=0)
    batch = feed.sample().batch
    assert batch.notes["log_prob"].tolist() == pytest.approx([-math.log(3)] * 8)
    assert algorithm.loss(module, module, batch, torch.ones(8)).metrics["entropy"].item() == pytest.approx(math.log(3))


def test_an_evaluations_random_actions_are_legal():
    job = masked_job()
    config = job.config.evaluation.model_copy(update={"epsilon": 1, "episodes": 30})
    evaluator = make_evaluator({SOLE: (algorithm := algorithm_of(job))}, job.config.env, config)
    evaluator.start(EvaluationRequest(Snapshot(Counters(), constant_q(algorithm, Q)), 0, 30))
    assert evaluator.advance(np.inf).mean == pytest.approx(10 / 3, abs=0.8)


def test_an_algorithm_that_ignores_the_mask_is_named(monkeypatch):
    runner = EnvRunner(masked_job(epsilon_base=1), 0)
    monkeypatch.setattr(small.Masked, "pay", small.Cue.pay)
    unmasked = runner.source.specs[SOLE].model_copy(update={"action_mask": None})
    monkeypatch.setattr(runner._cutters[SOLE]._explorer._algorithm, "spec", unmasked)
    assert any("must obey `inputs.action_mask`" in warning for warning in runner.sample().tally.warnings)


@pytest.mark.parametrize(
    ("env", "overrides"), [("Masked", ["algorithm=rllib_ppo"]), ("MaskedChoices", ["env.factored_actions=false"])]
)
def test_what_cannot_obey_a_mask_that_nobody_asked_for_says_so_and_trains_without(env, overrides):
    warnings, given = [], as_targets()
    job = prepare(*compose_from_python([*overrides, "env=gym", f"env._target_=small.{env}"], given), warnings.append)
    assert job.spec.action_mask is None and any("ignores the observation's action_mask" in each for each in warnings)


@pytest.mark.parametrize(
    ("algorithm", "env", "source"),
    [
        ("apex_dqn", "Masked", "auto"),
        ("r2d2", "MaskedApart", "info"),
        ("ppo", "MaskedApart", "method"),
        ("apex_dqn", "MaskedChoices", "auto"),
        pytest.param("r2d2", "MaskedChoices", "auto", marks=pytest.mark.slow),
        ("ppo", "MaskedChoices", "auto"),
    ],
)
def test_a_run_learns_with_no_illegal_action_and_its_policy_obeys(algorithm, env, source, capsys):
    own = [f"algorithm={algorithm}", "env=gym", f"env._target_=small.{env}", f"env.action_mask={source}"]
    quick = ["algorithm.gamma=0", "algorithm.lr=1e-2", *["algorithm.sequence_length=4"] * (algorithm == "r2d2")]
    result = train(*own, *quick, "+env.max_restarts=0", "stop.env_steps=3000")
    assert result.metrics["evaluation/episode_return_mean"] == 10 and not capsys.readouterr().err
    policy, played = rlpipe.load_policy(result.run_dir, "latest"), getattr(small, env)()
    obs, reward, total = played.reset(seed=0)[0], 0, 0
    for _ in range(10):
        obs, reward, *_ = played.step(policy.act(obs, reward, None if source == "auto" else played.action_masks()))
        total += reward
    assert total == 10
    if source != "auto":
        with pytest.raises(ValueError, match="needs action_mask="):
            policy.act(obs)


def test_any_policy_obeys_a_mask_that_it_is_given_one_for_each_of_a_batch():
    policy = rlpipe.load_policy(train("stop.env_steps=10").run_dir)
    assert policy.act(np.zeros((2, 4)), action_mask=[[1, 0], [0, 1]]).tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"action_mask has shape \(2,\)"):
        policy.act(np.zeros(4), action_mask=[1, 0, 1])


def test_masked_choices_pass_the_redis_validator_and_an_option_outside_does_not():
    job = make_job(env=MASKED | {"_target_": "small.MaskedChoices", "factored_actions": True})
    Validator(job).check(fragment := EnvRunner(job, 0).sample())
    with pytest.raises(Exception, match="outside the action space"):
        Validator(job).check(dataclasses.replace(fragment, action=np.full_like(fragment.action, 2)))


def test_a_mask_that_is_not_chosen_silently_is_pointed_out(capsys):
    train("env=gym", "env.id=Taxi-v3", "stop.env_steps=10", "evaluation.max_episode_steps=5")
    assert "add env.action_mask=info" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ("MaskedApart +env.kwargs.broken=short", rlpipe.RunError, "at step 7 .* has 3 entries, and its actions have 4"),
        ("MaskedApart +env.kwargs.broken=empty", rlpipe.RunError, "at step 7 .* allows nothing"),
        ("Cue", rlpipe.ConfigError, r'has no info\["action_mask"\]'),
        ("WideAction algorithm=ppo", rlpipe.ConfigError, "needs discrete actions"),
        ("MaskedChoices env.factored_actions=false", rlpipe.ConfigError, "Use env.factored_actions=true"),
        ("MaskedApart algorithm=rllib_ppo", rlpipe.ConfigError, "takes no action masks"),
    ],
)
def test_a_wrong_mask_fails_with_the_step_and_the_cause(overrides, error, message):
    with pytest.raises(error, match=message):
        train("env=gym", "env.action_mask=info", *f"env._target_=small.{overrides}".split())
