"""Environments as they are: their actions, `info`, files, generators, speed and size."""

import dataclasses
import json
import os
import threading
import time
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import small
from builders import make_experiment, make_job, make_source
from gymnasium import spaces
from running import rows_of, train
from stepping import reset, spec_of, step

import rlpipe
from rlpipe.acting.check import check, describe
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.api.train import run
from rlpipe.cli.commands.eval import main as score
from rlpipe.compat import machine
from rlpipe.config import copies
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.store.checkpoints import load_checkpoint

CUE = make_experiment(env={"id": None, "_target_": "small.Cue"}).env
RETURN = "evaluation/episode_return_mean"


def on(name, *overrides):
    return train("env=gym", f"env._target_=small.{name}", *overrides)


def weights_of(result):
    return [array.tolist() for array in load_checkpoint(result.run_dir, "latest").snapshot.weights.values()]


def scored(capsys, *arguments):
    capsys.readouterr()
    score([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("algorithm", "name", "least"),
    [
        ("apex_dqn", "Switches", 10),
        pytest.param("ppo", "Switches", 10, marks=pytest.mark.slow),
        ("apex_dqn", "IntegerAction", 10),
        ("ppo", "TupleAction", 10),
        ("ppo", "WideAction", 9),
    ],
)
def test_every_kind_of_action_is_learnt_and_given_in_its_own_type(algorithm, name, least):
    result = on(name, f"algorithm={algorithm}", "algorithm.gamma=0", "algorithm.lr=5e-3", "stop.env_steps=6000")
    assert result.metrics[RETURN] >= least
    assert rlpipe.load_policy(result.run_dir).act(np.float32([0, 1])) in getattr(small, name).action_space


def test_nested_actions_keep_their_order_bounds_and_types():
    taken = deque()
    inner = spaces.Tuple([spaces.Box(2, 6, (2,)), spaces.Discrete(3, start=-1)])
    space = spaces.Dict(arm=inner, lamps=spaces.MultiBinary(2), steps=spaces.Box(5, 9, (1,), np.int32))
    envs = make_source(
        {"kind": "gym", "id": "builders:AnySpaces-v0", "kwargs": {"action_space": space, "taken": taken}}
    )
    envs.reset(0)
    step(envs, np.float32([[0, 1, 0, 4, 0.5, -7]]))  # the choices first, then the numbers
    assert taken[0] in space and spec_of(envs).actions.n == 3 + 2 * 2 + 5 + 2
    np.testing.assert_equal(taken[0], {"arm": ([5, 2], -1), "lamps": [1, 0], "steps": [9]})


class OneNumber(rlpipe.ApexDQN):
    factored_actions = False


def test_a_class_that_asks_for_one_number_for_an_action_gets_it_as_does_init_from():
    choices = ["env=gym", "env._target_=small.MaskedChoices", "env.action_mask=null", "+env.max_restarts=99"]
    choices += ["stop.env_steps=10", "evaluation.max_episode_steps=1"]
    own = train(*choices, f"algorithm._target_={__name__}.OneNumber").run_dir
    assert (
        load_checkpoint(own).spec.actions.n
        == load_checkpoint(train(*choices, f"init_from={own}").run_dir).spec.actions.n
        == 6
    )
    assert load_checkpoint(train(*choices).run_dir).spec.actions.n == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("TupleAction", "a Tuple or Dict with the Box action/1.\nTry algorithm=ppo"),
        ("Switches env.factored_actions=false", "65,536 combinations.*\nUse algorithm=apex_dqn"),
        ("OldReset", "Gym's old interface"),
        ("Succeeds +evaluation.env.kwargs.entries=3", r"other spaces.*its obs is float32 \[3\]"),
        ("Cue +evaluation.env.kwarg.a=3", "unknown key evaluation.env.kwarg.\nDid you mean kwargs"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(overrides, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        on(*overrides.split())
    assert not Path("outputs").exists()


@pytest.mark.parametrize("name", ["RaggedInfo", "ArrayReward"])
def test_a_ragged_info_or_a_reward_in_an_array_trains_as_a_clean_one(name):
    assert weights_of(on(name)) == weights_of(on("Cue"))


def test_info_keys_are_floats_may_be_nested_and_one_that_never_comes_is_named(capsys):
    last = on("IntOrFloatInfo", "env.info_keys=[cost,kpi.idle,typo]", "evaluation.episodes=64").metrics
    for side in ("env_runners", "evaluation"):
        assert (last[f"{side}/info/cost"], last[f"{side}/info/kpi.idle"]) == (pytest.approx(0.45, abs=0.06), 2)
    assert capsys.readouterr().err.splitlines() == [
        "warning: no step has had info['typo'], which env.info_keys asks for. Check its spelling"
    ]


def test_a_held_out_environment_and_success_rates_in_a_run_and_in_eval(capsys):
    result = on("Succeeds", "+evaluation.env.kwargs.bonus=2", "evaluation.episodes=200")
    last = result.metrics
    assert (last["env_runners/episode_return_mean"], last[RETURN]) == pytest.approx((0, 20), abs=1e-4)
    assert [last[f"{side}/success_rate"] for side in ("env_runners", "evaluation")] == pytest.approx(
        [0.5] * 2, abs=0.12
    )
    assert rows_of(result.run_dir, "evaluations")[-1]["success_rate"] == last["evaluation/success_rate"]
    assert scored(capsys, result.run_dir)["mean"] == pytest.approx(20)
    other = scored(capsys, result.run_dir, "env.kwargs.bonus=3", "evaluation.max_episode_steps=4")
    assert (other["mean"], other["num_cut"], other["success_rate"]) == (12, 200, None)
    with pytest.raises(rlpipe.ConfigError, match="has no effect on a saved policy"):
        score([str(result.run_dir), "algorithm.lr=1"])


def test_a_policy_that_must_be_stochastic_is_pointed_out_and_scored_as_one(capsys):
    result = on("Switchback", "algorithm=ppo", "stop.env_steps=10000", "algorithm.batch_size=128")
    (warning,) = capsys.readouterr().err.splitlines()
    assert result.metrics[RETURN] == -200 and "evaluation.stochastic=true" in warning
    assert scored(capsys, result.run_dir, "--stochastic", "--episodes=500")["mean"] == pytest.approx(-12, abs=1.5)
    drawn = rlpipe.load_policy(result.run_dir).act(np.zeros(2000, int), stochastic=True)
    assert drawn.mean() == pytest.approx(0.55, abs=0.15)


def test_eval_plays_as_the_run_was_evaluated_and_gives_an_interval(capsys):
    run_dir = on("Switchback", "algorithm=ppo", "evaluation.stochastic=true", "stop.env_steps=100").run_dir
    drawn = scored(capsys, run_dir, "--episodes=200")
    assert -18 < drawn["low"] < drawn["mean"] < drawn["high"] < -8 and drawn["episodes"] == 200
    greedy = scored(capsys, run_dir, "--no-stochastic", "--episodes=2")
    assert (greedy["low"], greedy["mean"], greedy["high"]) == (-200,) * 3
    assert scored(capsys, run_dir, "--episodes=1")["low"] is None


def test_the_global_generators_are_seeded(capsys):
    first, again, other = (on("GlobalRandom", f"seed={seed}", "stop.env_steps=400") for seed in (3, 3, 4))
    assert weights_of(first) == weights_of(again) != weights_of(other)
    assert scored(capsys, first.run_dir) == scored(capsys, first.run_dir)


def test_a_relative_path_keeps_its_meaning_in_another_folder(capsys):
    for folder, amount in (("home", "3"), ("away", "1")):
        Path(folder).mkdir()
        Path(folder, "pay.txt").write_text(amount)
    os.chdir("home")
    run_dir = on("FromFile", "+env.kwargs.path=pay.txt", "stop.env_steps=50").run_dir
    os.chdir("../away")
    assert scored(capsys, run_dir)["mean"] == 30
    last = rlpipe.resume(run_dir, ["stop.env_steps=300"], quiet=True).metrics
    assert (last[RETURN], last["env_runners/episode_return_mean"], Path.cwd().name) == (30, 30, "away")


def test_a_recipes_number_keys_stay_numbers_and_hydras_resolver_works(capsys):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/table.yaml").write_text(
        "# @package _global_\ndefaults: [override /env: gym]\nrun_dir: ${hydra:runtime.cwd}/run\n"
        "env: {_target_: small.Table, kwargs: {pay: {0: 2.0, 1: 2.0}}}"
    )
    overrides = ["experiment=table", "cluster=inline", "logger=none", "stop.env_steps=10"]
    run(prepare(*compose(overrides, "conf"), print), quiet=True)
    assert (
        scored(capsys, "run")["mean"] == rlpipe.resume("run", ["stop.env_steps=2000"], quiet=True).metrics[RETURN] == 20
    )


def test_each_copy_can_learn_an_index_of_its_own():
    places = set()

    def make(worker_index, vector_index):
        places.add((worker_index, vector_index))
        return small.Cue()

    sizes = {"cluster.num_env_runners": 2, "cluster.num_envs_per_env_runner": 2, "evaluation.episodes": 2}
    rlpipe.train({"cluster": "inline", "logger": "none", "stop.env_steps": 10} | sizes, env=make, quiet=True)
    assert places == {(worker, copy) for worker in range(3) for copy in range(2)}


def test_a_text_leaf_is_left_out_by_name_and_ales_old_ids_are_found(monkeypatch):
    monkeypatch.setattr(small.Cue, "observation_space", spaces.Dict(mission=spaces.Text(5), room=spaces.Discrete(3)))
    monkeypatch.setattr(small.Cue, "observe", lambda self: {"mission": "go", "room": self.cue})
    job = prepare(*compose(["env=gym", "env._target_=small.Cue"]), (warnings := []).append)
    assert [part.name for part in job.spec.parts] == ["obs/room"]
    assert "does not see obs/mission, a Text" in warnings[0]
    assert spec_of(make_source({"kind": "gym", "id": "Pong-v4"})).actions.n == 6


def test_an_evaluation_whose_every_episode_raises_ends_the_run():
    with pytest.raises(rlpipe.RunError, match="IndexError"):
        on("OffByOne", "stop.env_steps=10", "evaluation.episodes=13")


def test_a_first_step_that_exits_leaves_the_check_unharmed(monkeypatch):
    monkeypatch.setattr(small.Cue, "pay", lambda *_: os._exit(1))
    assert check(CUE, 60, tries_two=False) == describe(CUE)


def test_a_copys_memory_is_weighed(monkeypatch):
    monkeypatch.setattr(small.Cue, "__init__", lambda self: setattr(self, "world", np.ones(25_000_000)), raising=False)
    found = check(CUE, 60, tries_two=False)
    assert found.bytes_per_copy == pytest.approx(200e6, rel=0.2)


def test_a_few_slow_steps_at_the_start_do_not_make_a_simulator_slow(monkeypatch):
    delays, pay = iter([0.03] * 5), small.Cue.pay
    monkeypatch.setattr(small.Cue, "pay", lambda *arguments: (time.sleep(next(delays, 0)), pay(*arguments))[1])
    assert check(CUE, 60, tries_two=False).step_s < 0.03


def test_threaded_copies_step_at_once_and_give_the_same_streams(monkeypatch):
    def streams(threaded):
        envs = make_source({"kind": "gym", "_target_": "small.Cue", "threaded": threaded}, 3)
        return [*map(dataclasses.asdict, [reset(envs, 5), *(step(envs, np.array([0, 1, 0])) for _ in range(25))])]

    expected, all_in_step, pay = streams(False), threading.Barrier(3, timeout=60), small.Cue.pay
    monkeypatch.setattr(small.Cue, "pay", lambda *arguments: (all_in_step.wait(), pay(*arguments))[1])
    np.testing.assert_equal(streams(True), expected)


def test_a_simulator_that_waits_gets_threads():
    one_runner = ["env=gym", "cluster.num_env_runners=1"]
    jobs = [prepare(*compose([*one_runner, f"env._target_=small.{name}"]), print) for name in ("Slow", "Cue")]
    assert [(job.config.env.threaded, job.copies_per_runner) for job in jobs] == [(True, 4), (False, 32)]


@pytest.mark.parametrize(
    ("found", "sizes"),
    [
        ({"step_s": 1e-4}, (32, 32, 60, 32)),
        ({"step_s": 0.1, "step_cpu_s": 0.1}, (4, 25, 60, 32)),
        ({"step_s": 5, "step_cpu_s": 5}, (4, 8, 800, 32)),
        ({"step_s": 1e-4, "bytes_per_copy": 2e9}, (5, 32, 60, 1)),
    ],
)
def test_counts_and_the_timeout_follow_the_measured_step_and_size(found, sizes, monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 24e9)
    config, warnings = prepare(*compose(["env=gym", "env._target_=small.Cue", "cluster=inline"]), print).config, []
    values = config.plain()
    copies.fit_sizes(values, config, dataclasses.replace(describe(config.env), **found), warnings.append)
    cluster = [values["cluster"][key] for key in ("num_envs_per_env_runner", "rollout_fragment_length", "timeout_s")]
    assert (*cluster, values["evaluation"]["max_copies"]) == sizes
    assert len(warnings) == (sizes != (32, 32, 60, 32))


def test_a_held_out_setting_keeps_its_nested_neighbours():
    config = make_experiment(env={"kwargs": {"rules": {"pay": 10, "level": 1}}}).env
    assert config.changed({"kwargs": {"rules": {"level": 2}}}, "").kwargs == {"rules": {"pay": 10, "level": 2}}


def test_a_slow_first_step_is_no_slow_simulator(monkeypatch):
    monkeypatch.setattr(small.Cue, "pay", lambda self, action: time.sleep(0.3 * (self.t == 0)) or 0.0)
    assert not copies.waits(check(CUE, 60, tries_two=False))


def test_the_success_rate_counts_the_failures_before_the_first_success_and_is_absent_without_the_key():
    job = make_job(env={"id": None, "_target_": "small.Succeeds"}, cluster={"rollout_fragment_length": 11})
    tallies = [EnvRunner(job, index).sample().tally for index in range(8)]
    assert {tally.sums["env_runners/success_rate"] for tally in tallies} == {(0, 1), (1, 1)}
    assert not [name for name in on("Cue", "stop.env_steps=200").metrics if "success" in name]
