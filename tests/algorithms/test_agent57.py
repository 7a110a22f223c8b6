"""Agent57's bandit, novelty and targets, and their way from the runner to the learner and back."""

import dataclasses
from pathlib import Path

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
from rlpipe.algorithms.reward_unit import grow_unit
from rlpipe.learning.feeds import make_feed
from rlpipe.learning.scales import Scales
from rlpipe.networks.novelty import Cells, EpisodicNovelty, LifelongNovelty
from rlpipe.spec.fragment import NO_ITEM, Weights
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import ObsPart
from rlpipe.store.checkpoints import load_checkpoint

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
    module = make_module(algorithm, seed=1)
    torch.manual_seed(0)
    for head in (module.head, module.intrinsic_head):  # which start at 0
        torch.nn.init.normal_(head.output.weight, std=0.3)
    return job, algorithm, module


def recorded(bandit, arms, returns):
    bandit.record(torch.tensor(arms), torch.tensor(returns, dtype=torch.float32), 0.1)
    return bandit


def test_the_bandit_tries_each_arm_first():
    assert Bandit(4, 8).chances(0.5).tolist() == [0.25] * 4
    assert recorded(Bandit(4, 8), [0, 2], [9, 9]).chances(0.5).tolist() == [0.125, 0.375, 0.125, 0.375]


@pytest.mark.parametrize("unit", [1, 0.1, 1e6])
def test_the_bandits_bounds_count_in_the_deviation_of_its_window(unit):
    # The window keeps 2, 4, 4, 4, 5, 5, 7, 9, whose deviation is 2.
    returns = [unit * value for value in (100, 2, 4, 4, 4, 5, 5, 7, 9)]
    bandit = recorded(recorded(Bandit(3, 8), [2, 0], returns[:2]), [0, 0, 0, 1, 1, 2, 1], returns[2:])
    assert (bandit.upper_bounds(0.1) / unit).tolist() == pytest.approx([3.5 + 1, 19 / 3 + 2 / 3**0.5, 7 + 2])
    assert bandit.chances(0.3).tolist() == pytest.approx([0.1, 0.1, 0.8])


def test_slight_differences_in_return_do_not_settle_the_bandits_choice():
    bandit = recorded(Bandit(2, 5), [0, 0, 0, 0, 1], [0, 0, 0, 0, -0.01])
    assert bandit.upper_bounds(0.1).tolist() == pytest.approx([0.1 / 2, 0.1 - 0.01])


def test_where_all_returns_are_equal_the_bandit_picks_the_least_played():
    assert recorded(Bandit(3, 4), [1, 0, 0, 1, 2], [0.1] * 5).chances(0).tolist() == [0, 0.5, 0.5]


def fitted_cells(x, group=None):
    part = ObsPart(name="obs", kind="vector", source_shape=x.shape[1:], dtype=x.numpy().dtype.name)
    job, _, _ = built()
    torch.manual_seed(0)
    cells = Cells(job.spec.model_copy(update={"parts": (part,)}), job.config.network)
    return cells, cells.calibrate({"obs": x}, group or Group(), True)


def test_a_cell_is_the_parity_of_each_slab():
    cells, _ = fitted_cells(torch.tensor([[0.0, 0], [4, 100]]))  # 0 to 1 in their ranges, with a deviation of 1 in all
    assert cells.scale.tolist() == pytest.approx([1 / 4, 1 / 100])
    cells.offsets.fill_(0.25)
    cells.directions.zero_()[:, :3] = torch.tensor([[1.0, 0, -1], [0, 1, 0]])
    assert cells({"obs": torch.tensor([[0.0, 0], [2, 100], [4, 200]])}).tolist() == [0b000, 0b110, 0b101]


def test_cells_tell_apart_states_that_the_fit_never_saw_and_join_those_that_hardly_differ():
    cells, _ = fitted_cells(torch.eye(100)[:5])
    found, nudged = (cells({"obs": torch.eye(100) + nudge}) for nudge in (0, 1e-5))
    assert len(found.unique()) >= 99 and (found == nudged).sum() >= 98


def test_cells_wait_for_observations_that_differ_and_then_stay():
    cells, is_fitted = fitted_cells(torch.ones(4, 1))
    assert not is_fitted
    for far in (2.0, 50.0):
        assert cells.calibrate({"obs": torch.tensor([[0], [far]])}, Group(), True)
        assert cells.scale.item() == pytest.approx(0.5**0.5)


def test_a_flag_that_the_fit_never_saw_set_counts_beside_wide_entries():
    cells, _ = fitted_cells(torch.tensor([[0.0, 0, 0], [500, 500, 0]]))
    assert cells.scale.tolist() == pytest.approx([1 / 500, 1 / 500, 1])


def test_cells_tell_apart_float64_observations_far_from_0():
    cells, _ = fitted_cells(far := 1e12 + torch.arange(8, dtype=torch.float64)[:, None])
    assert len(cells({"obs": far}).unique()) == 8


def test_a_learner_whose_observations_are_all_alike_takes_its_cells_from_the_others():
    class Pair(Group):
        size = 2

        def all_reduce(self, tensor):
            tensor += 3  # the other's share

    cells, is_fitted = fitted_cells(torch.ones(4, 1), Pair())
    assert is_fitted and cells.scale.tolist() == [3]


def test_the_fit_leaves_out_the_blank_rows_after_an_episode():
    _, algorithm, module = built(burn_in=1, normalize_rewards=False)
    name, width = algorithm.spec.parts[0].name, module.cells.flat.size
    obs = torch.tensor([0.0, 1000, 1002, 0]).view(4, 1, 1).expand(4, 1, width)
    blank = dict.fromkeys(field.name for field in dataclasses.fields(rlpipe.Sequences))
    batch = rlpipe.Sequences(**blank | {"obs": {name: obs}, "final": torch.tensor([[False], [True], [True]])})
    (scales := Scales(algorithm, [module], Group())).restart(0, is_blank=True)
    scales.calibrate(batch)
    assert scales.is_calibrated
    x = module.cells.flat({name: obs[1:3, 0]}) * module.cells.scale
    assert (x[1] - x[0]).norm().item() == pytest.approx(2**0.5, rel=1e-3)


def test_a_runner_notes_each_episodes_first_visits():
    job, _, module = built(length=4)  # until the fit, all observations share a cell
    fragment = EnvRunner(job, 0).sample(Weights(0, get_weights(module)))
    assert fragment.notes["episodic"][:, 0].tolist() == [1, 0, 0, 0, 0, 1, 0, 0]


def test_lifelong_novelty_by_hand():
    novelty = LifelongNovelty()
    novelty.record(torch.tensor([7, 7, 7, 7, 9]))  # 1 / sqrt(visits) is 0.6 on average
    assert novelty(torch.tensor([7, 9, 0])).tolist() == pytest.approx([0.5 / 0.6, 1 / 0.6, 1 / 0.6])
    novelty.record(torch.full((10**4,), 3))
    assert novelty(torch.tensor([3, 0])).tolist() == pytest.approx([0.01 / (103 / 10005), 10])


@given(st.lists(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), min_size=2, max_size=2), max_size=30))
def test_episodic_novelty_is_that_of_a_set_for_each_episode(steps):
    novelty, seen = EpisodicNovelty(2), [set(), set()]
    for step in steps:
        cells, first = np.array(step)[:, 0], np.array(step)[:, 1] == 0
        seen = [set() if begins else met for met, begins in zip(seen, first, strict=True)]
        assert novelty.visit(cells, first).tolist() == [cell not in met for cell, met in zip(cells, seen, strict=True)]
        seen = [met | {cell} for cell, met in zip(cells, seen, strict=True)]


def test_the_family_runs_from_no_curiosity_to_the_most():
    _, algorithm, module = built()
    np.testing.assert_allclose(algorithm.mix(module), [[1, 0.6, 0.2], [0, 0.4, 0.8]], atol=1e-6)
    assert algorithm.discounts(module).tolist() == pytest.approx([0.5, 0.75, 0.875])


def test_both_values_follow_the_action_of_their_mixture_and_a_step_gets_the_next_rows_bonus():
    _, algorithm, module = built(n_step=1, value_rescaling=False)
    module.reward_unit.fill_(2)
    module.reward_weight.fill_(1)
    module.end_rate.fill_(0.02)
    module.lifelong.visits[:3] = torch.tensor([1, 16, 4])
    module.lifelong.usual.mean.fill_(1 / 8)  # so the bonuses are 8, 2 and 4
    values = torch.tensor([[4.0, 0], [0, 8]])[:, None].expand(3, 1, 2, 3, 2)  # action 0 pays, and 1 is novel
    greedy = algorithm.mixed(module, values, None).argmax(-1)
    assert greedy[0, 0].tolist() == [0, 1, 1]
    rows = {"action": [0, 1, 0], "reward": [2.0, 6, 0], "cell": [0, 1, 2], "episodic": [1.0, 1, 1]}
    rows |= {"terminated": [False, True, False], "final": [False, False, True]}
    rows = {name: torch.tensor(column)[:, None] for name, column in rows.items()}
    errors = algorithm.td_errors(module, values, 2 * values, greedy, rows)
    assert errors[0, 0].tolist() == [[1 + 0.5 * 8 - 4, 1 - 4, 1 - 4], [1, 1 + 0.75 * 16, 1 + 0.875 * 16]]
    # An end that is rare stops the extrinsic value alone.
    assert errors[1, 0].tolist() == [[3, 3, 3], [2 - 8, 2 + 0.75 * 16 - 8, 2 + 0.875 * 16 - 8]]
    module.lifelong.visits[2] = 64  # a familiar end, with a bonus of 1, stops both
    errors = algorithm.td_errors(module, values, 2 * values, greedy, rows)
    assert errors[1, 0].tolist() == [[3, 3, 3], [0.5 - 8] * 3]
    module.end_rate.fill_(0.002)  # unless ends are seldom, as at a goal whose view is that of any other corner
    errors = algorithm.td_errors(module, values, 2 * values, greedy, rows)
    assert errors[1, 0].tolist() == [[3, 3, 3], [0.5 - 8, 0.5 + 0.75 * 16 - 8, 0.5 + 0.875 * 16 - 8]]


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_rewards_of_any_unit_count_as_slight_beside_the_bonus_until_a_prize_recurs(unit):
    _, algorithm, module = built()
    module.reward_unit.fill_(unit)
    module.reward_limit.fill_(10.1 * unit)
    values, greedy = torch.tensor([[40.0, 0], [0, 1]])[:, None].expand(2, 3, 2), []
    rows = {name: np.zeros((1, 1), column.dtype) for name, column in algorithm.extra_columns().items()}
    rows |= {"first": np.array([[False]]), "final": np.array([[False]]), "action": np.array([[0]])}
    rows["terminated"] = np.array([[False]])
    rows |= {f"obs/{part.name}": part.blank(1)[None] for part in algorithm.spec.parts}
    for reward in (-unit, 1000 * unit, unit):
        algorithm.take_in(module, rows | {"reward": np.float32([[reward]])})
        greedy.append(algorithm.mixed(module, values, None).argmax(-1).tolist())
    assert greedy == [[0, 1, 1], [0, 1, 1], [0, 0, 0]]


def test_a_new_reward_unit_leaves_the_intrinsic_values():
    _, _, module = built()
    before = module.values(features := torch.ones(module.size), None)
    grow_unit(module, 4.0)
    torch.testing.assert_close(module.values(features, None), before / torch.tensor([4.0, 1])[:, None, None])


@pytest.mark.parametrize("core", ["lstm", "gru", "lru"])
def test_with_equal_weights_the_learner_finds_the_runners_priorities(core):
    job, algorithm, module = built(core=core, advantage_learning=0.5)
    runner, feed = EnvRunner(job, 0), make_feed(algorithm, job.config, Group(), 0)
    first = []
    module.cells.scale.fill_(1)
    module.lifelong.visits.random_(1, 9)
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
        names = "first", "terminated", "final", "reward", "action"
        rows.append(fragment.notes | {name: getattr(fragment, name) for name in names})
        rows[-1] |= {f"obs/{name}": x for name, x in fragment.obs.items()}
    rows = {name: np.concatenate([each[name] for each in rows]) for name in rows[0]}
    assert rows["policy"][:, 0].tolist() == [2] * 10 + [1] * 6
    logged = algorithm.take_in(module, rows)
    assert (module.bandit.arms[-4:].tolist(), module.bandit.returns[-3:].tolist()) == ([-1, 2, 2, 1], [10] * 3)
    assert [logged[f"policy/{j}/share"].mean() for j in range(3)] == pytest.approx([0, 1 / 3, 2 / 3])


def test_curiosity_opens_a_lock_under_noise_although_wrong_digits_pay_at_once(monkeypatch):
    """Random digits would open it once in about 100,000 steps."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    lock = ["env=gym", "env.id=benchmarks.exploration_tasks:NoisyLock-v0", "+env.kwargs.length=7"]
    small = ["network.hidden=[64]", "algorithm.core_size=8", "algorithm.sequence_length=2", "algorithm.burn_in=0"]
    small += ["algorithm.batch_size=32", "cluster.rollout_fragment_length=8", "cluster.weight_sync_steps=8"]
    limits = ["stop.env_steps=30_000", "stop.eval_return=0.9", "evaluation.every_env_steps=2000"]
    result = rlpipe.train(["algorithm=agent57", "cluster=inline", "logger=none", *lock, *small, *limits], quiet=True)
    assert result.score.mean > 0.9
    assert result.metrics["exploration/cells"] < 40  # 8 places, and a few cells from before the noise was known


@pytest.mark.slow
@pytest.mark.parametrize(("curiosity", "found"), [(1, True), (0, False)])
def test_curiosity_finds_a_treasure_that_random_actions_do_not(curiosity, found, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    sea = ["env=gym", "env.id=deep_sea:DeepSea-v0", "+env.kwargs.size=16", "evaluation.every_env_steps=5000"]
    limits = ["stop.env_steps=100_000", "stop.eval_return=0.9", "evaluation.episodes=1"]
    agent = ["algorithm=agent57", f"algorithm.curiosity={curiosity}", "cluster=inline", "logger=none"]
    result = rlpipe.train([*agent, *sea, *limits], quiet=True)
    assert (result.metrics["evaluation/best_return_mean"] > 0.9) == found


def test_a_run_logs_its_exploration_and_a_resume_keeps_it():
    brief = ["algorithm=agent57", "algorithm.bandit_window=2000", "replay.learning_starts=500", "stop.env_steps=2000"]
    result = train(*brief, "env=gym", "env.id=Taxi-v3", "env.action_mask=info", "+env.kwargs.max_episode_steps=10")
    assert result.metrics["exploration/bonus"] > 0
    assert sum(result.metrics[f"exploration/policy/{j}/share"] for j in range(4)) == pytest.approx(1)
    assert 100 < result.metrics["exploration/cells"] <= 501  # Taxi's states, and the cell of the steps before the fit
    before = load_checkpoint(result.run_dir, "latest").snapshot.weights
    rlpipe.resume(result.run_dir, ["stop.env_steps=4000"])
    after = load_checkpoint(result.run_dir, "latest").snapshot.weights
    assert (after["cells.scale"] == before["cells.scale"]).all()
    assert (after["lifelong.visits"] >= before["lifelong.visits"]).all() and after["lifelong.visits"].sum() >= 4000
    before, after = ([arm for arm in weights["bandit.arms"].tolist() if arm >= 0] for weights in (before, after))
    assert 50 < len(before) < len(after) and after[: len(before)] == before
