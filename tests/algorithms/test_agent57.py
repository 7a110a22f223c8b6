"""Agent57's bandit, novelty and targets, and their way from the runner to the learner and back."""

import numpy as np
import pytest
import torch
from builders import R2D2_SETTINGS, counter_env, make_job
from hypothesis import given
from hypothesis import strategies as st
from running import train

import rlpipe
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.bandit import Bandit
from rlpipe.algorithms.modules import algorithm_of, get_weights, make_module
from rlpipe.algorithms.reward_unit import change_unit
from rlpipe.core.fragment import NO_ITEM, Weights
from rlpipe.core.group import Group
from rlpipe.networks.novelty import EpisodicMemory
from rlpipe.runs.checkpoints import load_checkpoint

SETTINGS = R2D2_SETTINGS | {
    "_target_": "rlpipe.algorithms.agent57.Agent57",
    "num_policies": 3,
    "curiosity": 0.8,
    "curious_gamma": 0.875,
    "bonus_scale": 0.5,
    "bandit_window": 10,
    "bandit_epsilon": 0.0,
}


def built(length=7, **settings):
    job = make_job(algorithm=SETTINGS | settings, env=counter_env(length=length))
    algorithm = algorithm_of(job)
    return job, algorithm, make_module(algorithm, seed=1)


def recorded(bandit, arms, returns):
    bandit.record(torch.tensor(arms), torch.tensor(returns, dtype=torch.float32))
    return bandit


def test_the_bandit_tries_each_arm_first():
    assert Bandit(4, 8).chances(0.5).tolist() == [0.25] * 4
    assert recorded(Bandit(4, 8), [0, 2], [9, 9]).chances(0.5).tolist() == [0.125, 0.375, 0.125, 0.375]


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_the_bandits_bounds_count_in_the_deviation_of_its_window(unit):
    # The window keeps 2, 4, 4, 4, 5, 5, 7, 9, whose deviation is 2.
    returns = [unit * value for value in (100, 2, 4, 4, 4, 5, 5, 7, 9)]
    bandit = recorded(recorded(Bandit(3, 8), [2, 0], returns[:2]), [0, 0, 0, 1, 1, 2, 1], returns[2:])
    assert (bandit.upper_bounds() / unit).tolist() == pytest.approx([3.5 + 1, 19 / 3 + 2 / 3**0.5, 7 + 2])
    assert bandit.chances(0.3).tolist() == pytest.approx([0.1, 0.1, 0.8])


def test_where_all_returns_are_equal_the_bandit_has_no_favourite():
    assert recorded(Bandit(2, 3), [0, 0, 0, 1, 0], [0.1] * 5).chances(0).tolist() == [0.5, 0.5]


def test_episodic_novelty_by_hand():
    memory = EpisodicMemory(1, size=1)
    visits = [(0, True), (10, False), (10, False), (0.1, False), (0, True)]
    found = [memory.visit(np.float32([[x]]), np.array([first]))[0] for x, first in visits]
    # 0.1 lies 0.01 from the nearest, squared, and 49.01 from the two on average.
    assert found == pytest.approx([1, 100 / 100.1, 0, 0.01 / (0.01 + 0.04901), 1], abs=1e-5)


@given(st.lists(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), min_size=2, max_size=2), max_size=30))
def test_episodic_novelty_is_that_of_a_list_of_the_latest_first_visits(steps):
    memory, seen = EpisodicMemory(2, size=5, capacity=3), [[], []]
    for step in steps:
        places, first = np.array(step)[:, 0], np.array(step)[:, 1] == 0
        novelty = memory.visit(np.eye(5, dtype=np.float32)[places], first)
        for b, place in enumerate(places):
            seen[b] = [] if first[b] else seen[b][-3:]
            assert novelty[b] == pytest.approx(float(place not in seen[b]), abs=2e-3)
            seen[b] += [place] * (place not in seen[b])


def test_the_family_runs_from_no_curiosity_to_the_most():
    _, algorithm, module = built()
    np.testing.assert_allclose(algorithm.mix(module), [[1, 0.9, 0.2], [0, 0.1, 0.8]], atol=1e-6)
    assert algorithm.discounts(module).tolist() == pytest.approx([0.5, 0.75, 0.875])


def test_both_values_follow_the_action_of_their_mixture_and_a_step_gets_the_next_rows_bonus():
    _, algorithm, module = built(n_step=1, value_rescaling=False)
    module.reward_unit.fill_(2)
    values = torch.tensor([[4.0, 0], [0, 8]])[:, None].expand(3, 1, 2, 3, 2)  # action 0 pays, and 1 is novel
    greedy = algorithm.mixed(module, values, None).argmax(-1)
    assert greedy[0, 0].tolist() == [0, 0, 1]
    rows = {"action": [0, 1, 0], "reward": [2.0, 6, 0], "bonus": [100.0, 2, 4]}
    rows |= {"terminated": [False, True, False], "final": [False, False, True]}
    errors = algorithm.td_errors(
        module, values, 2 * values, greedy, {k: torch.tensor(v)[:, None] for k, v in rows.items()}
    )
    assert errors[0, 0].tolist() == [[1 + 0.5 * 8 - 4, 1 + 0.75 * 8 - 4, 1 - 4], [1, 1, 1 + 0.875 * 16]]
    assert errors[1, 0].tolist() == [[3, 3, 3], [2 - 8] * 3]


def test_a_new_reward_unit_leaves_the_intrinsic_values():
    _, _, module = built()
    before = module.values(features := torch.ones(module.size), None)
    change_unit(module, 4.0)
    torch.testing.assert_close(module.values(features, None), before / torch.tensor([4.0, 1])[:, None, None])


@pytest.mark.parametrize("core", ["lstm", "gru", "lru"])
def test_with_equal_weights_the_learner_finds_the_runners_priorities(core):
    job, algorithm, module = built(core=core, advantage_learning=0.5)
    runner, feed = EnvRunner(job, 0), algorithm.make_feed(job.config, Group(), 0)
    first = []
    for _ in range(4):
        feed.buffer.add(fragment := runner.sample(Weights(0, get_weights(module))))
        first += fragment.priority[fragment.priority != NO_ITEM].tolist()
    sample = feed.buffer.sample(2048)
    priorities = algorithm.loss(module, module, sample.batch, torch.ones(2048)).priorities
    assert priorities[np.unique(sample.keys, return_index=True)[1]].tolist() == pytest.approx(first, rel=1e-3)


def test_a_runner_keeps_the_bandits_choice_for_an_episode_and_reports_its_return():
    job, algorithm, module = built(length=4)
    runner, rows = EnvRunner(job, 0), []
    for arm in (2, 1):
        module.bandit.best.copy_(torch.eye(3)[arm])
        fragment = runner.sample(Weights(arm, get_weights(module)))
        rows.append(fragment.notes | {"final": fragment.final})
    rows = {name: np.concatenate([each[name] for each in rows]) for name in rows[0]}
    assert rows["policy"][:, 0].tolist() == [2] * 10 + [1] * 6
    logged = algorithm.take_in(module, rows)
    assert (module.bandit.arms[-4:].tolist(), module.bandit.returns[-3:].tolist()) == ([-1, 2, 2, 1], [10] * 3)
    assert [logged[f"policy/{j}/share"].mean() for j in range(3)] == pytest.approx([0, 1 / 3, 2 / 3])


def test_a_run_logs_its_exploration_and_a_resume_keeps_it():
    brief = ["algorithm=agent57", "algorithm.bandit_window=2000", "replay.learning_starts=500", "stop.env_steps=2000"]
    result = train(*brief, "env=gym", "env.id=Taxi-v3", "env.action_mask=info", "+env.kwargs.max_episode_steps=10")
    assert result.metrics["exploration/bonus"] > 0
    assert sum(result.metrics[f"exploration/policy/{j}/share"] for j in range(4)) == pytest.approx(1)
    before = load_checkpoint(result.run_dir, "latest").snapshot.weights["bandit.arms"]
    rlpipe.resume(result.run_dir, ["stop.env_steps=4000"])
    after = load_checkpoint(result.run_dir, "latest").snapshot.weights["bandit.arms"]
    before, after = before[before >= 0].tolist(), after[after >= 0].tolist()
    assert 50 < len(before) < len(after) and after[: len(before)] == before
