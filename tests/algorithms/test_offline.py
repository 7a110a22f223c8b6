"""Behaviour cloning and IQL, against values that were worked out by hand."""

import math
from pathlib import Path

import minari
import numpy as np
import pytest
import torch
from builders import network_config
from gymnasium import spaces
from logs import learn, write_logs
from minari.data_collector import EpisodeBuffer

import rlpipe
from rlpipe.algorithms.iql import IQLSettings
from rlpipe.algorithms.modules import make_module
from rlpipe.algorithms.offline import OfflineSettings
from rlpipe.ops import advantage_weights, expectile_loss
from rlpipe.sources.spaces import describe_spaces

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
SEEN, SHARED = spaces.Box(-9, 9, (1,)), {"lr": 1e-3, "gamma": 0.5, "batch_size": 2}
FAST = "algorithm.lr=1e-2", "algorithm.average_over_updates=20"


def blank(kind, settings, actions):
    """An algorithm, and a module of it whose outputs are its last layers' biases."""
    algorithm = kind(settings, describe_spaces(SEEN, actions), network_config())
    module = make_module(algorithm).requires_grad_(False)
    for parameter in module.parameters():
        parameter.zero_()
    return algorithm, module


def two_steps(action, reward=(0.0, 0.0), discount=(0.5, 0.0)):
    obs = {"obs": torch.zeros(2, 1)}
    return rlpipe.Transitions(obs, torch.tensor(action), torch.tensor(reward), torch.tensor(discount), obs)


def test_the_expectile_loss_weighs_a_sample_above_the_estimate_more():
    assert expectile_loss(torch.tensor([2.0, -2]), 0.7).tolist() == pytest.approx([2.8, 1.2])


@pytest.mark.parametrize("unit", [1e-3, 1, 1e4])
def test_the_weights_of_advantages_do_not_depend_on_their_unit_and_are_capped(unit):
    advantage = unit * torch.tensor([1.0, -1])
    assert advantage_weights(advantage, 2, 100).tolist() == pytest.approx([7.389, 0.1353], rel=1e-3)
    assert advantage_weights(advantage, 9, 100)[0] == 100


def test_an_action_at_its_bound_has_an_ordinary_likelihood():
    algorithm, module = blank(rlpipe.BC, OfflineSettings(**SHARED), spaces.Box(0, 100, (1,)))
    module.policy.bias.fill_(math.atanh(0.5))
    batch = two_steps([[1.0], [-1.0]])  # 0.5 and 1.5 deviations from the mean
    assert algorithm.loss(module, module, batch, torch.ones(2)).total == pytest.approx(1.41421 + 0.34657, abs=1e-4)
    assert algorithm.merit(module, batch).tolist() == pytest.approx([-0.5, -1.5])


def test_a_clone_follows_most_of_the_logged_actions_and_not_their_mean():
    """The logs steer round an obstacle to the right in 70% of the steps. Their mean of 0.32 would hit it."""
    actions = np.random.default_rng(0).choice([0.8, -0.8], (400, 1), p=[0.7, 0.3])
    write_logs([[0]] * 800, actions, [0] * 400, [1] * 400, [True] * 400, spaces.Box(-1, 1, (1,)))
    assert rlpipe.load_policy(learn("bc", *FAST).run_dir).act([0]) == pytest.approx([0.8], abs=0.05)


def test_choices_are_drawn_by_default():
    """The logs run a heater in 30% of the steps. The likeliest choice would never switch it on."""
    is_on = np.random.default_rng(0).random(1000) < 0.3
    write_logs([[0]] * 2000, is_on, [0] * 1000, [1] * 1000, [True] * 1000, spaces.Discrete(2))
    drawn, greedy = (learn("bc", *FAST, *given).run_dir for given in ([], ["evaluation.stochastic=false"]))
    assert rlpipe.load_policy(drawn).act(np.zeros((5000, 1))).mean() == pytest.approx(0.3, abs=0.06)
    assert not rlpipe.load_policy(greedy).act(np.zeros((5000, 1))).any()


def test_the_merit_of_a_cloned_choice_is_its_brier_score():
    algorithm, module = blank(rlpipe.BC, OfflineSettings(**SHARED), spaces.Discrete(2))
    module.policy.bias[1] = math.log(3)
    assert algorithm.merit(module, two_steps([1, 0])).tolist() == pytest.approx([-0.125, -1.125])


def iql_with_constant_values():
    settings = IQLSettings(**SHARED, expectile=0.7, inverse_temperature=0, max_weight=100, tau=0.1)
    (algorithm, module), (_, target) = (blank(rlpipe.IQL, settings, spaces.Discrete(2)) for _ in range(2))
    heads = module.state_value, module.critic, module.twin, target.critic, target.twin, target.state_value
    for head, value in zip(heads, (2, 1, 3, 5, 4, 99), strict=True):
        head.output.bias.fill_(value)
    module.reward_unit.fill_(10)
    return algorithm, module, target


def test_iqls_losses():
    """V is 2, the target critics' lower value is 4, and the critics' targets are 1 + 0.5 V and, at a true end, 3."""
    algorithm, module, target = iql_with_constant_values()
    found = algorithm.loss(module, target, two_steps([0, 1], (10.0, 30.0)), torch.ones(2)).metrics
    expected = {"value_loss": 0.7 * 4, "critic_loss": (1 + 1 + 4 + 0) / 4, "actor_loss": math.log(2), "q_mean": 10}
    assert {name: float(value) for name, value in found.items()} == pytest.approx(expected)


def test_iqls_merit_is_the_gain_from_favouring_the_step_that_turned_out_better():
    """The outcomes are 10 + 0.5 * 20 and 30. Taking the second with a chance of 0.75, and not 0.5, gains 2.5."""
    algorithm, module, _ = iql_with_constant_values()
    batch = two_steps([0, 1], (10.0, 30.0))
    assert algorithm.merit(module, batch).mean() == 0
    module.policy.bias[1] = math.log(3)
    assert algorithm.merit(module, batch).mean() == pytest.approx(2.5)


def test_iql_bootstraps_at_a_cut_and_not_at_a_true_end_or_into_the_next_episode():
    """State 0 pays 1 and stays until the log is cut. State 1 pays 1 and ends, with state 0 as its last observation."""
    write_logs([[0], [0], [1], [0]] * 20, [0] * 40, [1] * 40, [1] * 40, [False, True] * 20, spaces.Discrete(2))
    policy = rlpipe.load_policy(learn("iql", *FAST, "algorithm.gamma=0.5", "algorithm.tau=0.2").run_dir, "latest")
    policy.act([[0], [1]])
    assert policy.last_value == pytest.approx([2, 1], abs=0.05)


def test_iql_joins_the_good_halves_of_two_episodes_and_cloning_follows_the_crowd():
    """Action 1 leads from state 0 to 1, and there pays 1. The logs take it a quarter of the time, in both states."""
    first, second = np.random.default_rng(0).random((2, 300)) < 0.25
    obs = [[state] for goes in first for state in (0, 1 if goes else -1, 0)]
    rewards = np.column_stack([np.zeros(300), first & second]).ravel()
    write_logs(obs, np.column_stack([first, second]).ravel(), rewards, [2] * 300, [True] * 300, spaces.Discrete(2))
    cloned, improved = (rlpipe.load_policy(learn(name, *FAST).run_dir) for name in ("bc", "iql"))
    assert [each.act([[0], [1]], stochastic=False).tolist() for each in (cloned, improved)] == [[0, 0], [1, 1]]
    assert cloned.last_value is None


@pytest.mark.parametrize("algorithm", ["bc", "iql"])
def test_a_mask_is_obeyed_and_an_action_is_judged_among_those_that_were_allowed(algorithm, monkeypatch, capsys):
    """Action 0 is taken whenever it is allowed. The last observation's mask allows nothing."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("datasets").absolute()))
    seen = spaces.Dict(obs=SEEN)
    ends = {"rewards": [1.0] * 3, "terminations": [False, False, True], "truncations": [False] * 3}
    steps = {"observations": {"obs": np.zeros((4, 1), np.float32)}, "actions": np.array([0, 2, 2]), **ends}
    episode = EpisodeBuffer(**steps, infos={"action_mask": np.int8([[1, 1, 1], [0, 1, 1], [0, 1, 1], [0, 0, 0]])})
    both = {"observation_space": seen, "action_space": spaces.Discrete(3)}
    minari.create_dataset_from_buffers("masked-v0", [episode] * 20, **both)
    result = learn(algorithm, *FAST, "data.path=masked-v0", "env.action_mask=info", updates=100)
    policy, masks = rlpipe.load_policy(result.run_dir), [[1, 1, 1], [0, 1, 1], [0, 1, 0]]
    assert policy.act({"obs": np.zeros((3, 1))}, action_mask=masks, stochastic=False).tolist() == [0, 2, 1]
    assert policy.act({"obs": np.zeros((99, 1))}, action_mask=[masks[2]] * 99, stochastic=True).tolist() == [1] * 99
    learn(algorithm, "data.path=masked-v0", updates=1)
    assert "holds action masks that this run ignores" in capsys.readouterr().err


@pytest.mark.parametrize("algorithm", ["bc", "iql"])
@pytest.mark.slow
def test_choices_and_numbers_in_one_action_are_learnt_by_recorded_updates(algorithm, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("datasets").absolute()))
    actions = spaces.Dict(gear=spaces.Discrete(3, start=1), pedal=spaces.Box(0, 8, (1,)), free=spaces.Box(0, np.inf))
    taken = {"gear": np.array([3] * 40), "pedal": np.full((40, 1), 6, "f4"), "free": np.full((40, 1), 2, "f4")}
    ends = {"rewards": [1.0] * 40, "terminations": [False] * 40, "truncations": [False] * 39 + [True]}
    episode = EpisodeBuffer(observations=np.zeros((41, 1), np.float32), actions=taken, **ends)
    minari.create_dataset_from_buffers("mixed-v0", [episode], observation_space=SEEN, action_space=actions)
    result = learn(algorithm, *FAST, "data.path=mixed-v0", "cluster.cpu_graphs=true")
    action = rlpipe.load_policy(result.run_dir).act([0])
    assert (action["gear"], *action["pedal"], *action["free"]) == pytest.approx((3, 6, 2), abs=0.2)
    assert "eagerly" not in capsys.readouterr().err
