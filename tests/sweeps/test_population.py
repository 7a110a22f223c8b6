"""`sweep=pbt`: its choices against literal values, and whole populations on real Ray."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml
from running import COMMAND, PATIENCE_S, SMALL, rows_of, started, train, wait_until

from rlpipe import ConfigError
from rlpipe.api import sweep
from rlpipe.report.page import make_report
from rlpipe.report.runs import load_runs
from rlpipe.store.checkpoints import load_checkpoint, take_over
from rlpipe.store.lineage import Rounds, Takeover
from rlpipe.sweeps import pbt, record
from rlpipe.sweeps.grammar import read
from rlpipe.sweeps.space import Choices, Interval

PBT = ["sweep=pbt", *SMALL, "cluster=inline", "logger=none", "run_dir=sweep"]


def test_the_weakest_quarter_and_the_failed_take_from_the_strongest():
    rng = np.random.default_rng(0)
    assert list(pbt.exploit({"a": 1, "b": 4, "c": 2, "d": 3}, rng)) == [("a", "b")]
    assert list(pbt.exploit({"a": 1, "b": 4, "c": None}, rng)) == [("a", "b"), ("c", "b")]
    assert list(pbt.exploit({"a": 5, "b": 5}, rng)) == []
    pairs = dict(pbt.exploit({str(score): score for score in range(8)}, rng))
    assert pairs.keys() == {"0", "1"} and set(pairs.values()) <= {"6", "7"}


@pytest.mark.parametrize(
    ("axis", "value", "expected"),
    [
        (Choices(key="k", values=["1e-4", "1e-3"], ordered=False), "1e-3", {"0.0005", "0.002"}),
        (Choices(key="k", values=["0.9", "0.99"], ordered=False), "0.99", {"0.972"}),
        (Interval(key="k", low=0.1, high=0.3, log=True, integer=False), "0.2", {"0.1", "0.3"}),
    ],
)
def test_a_step_stays_inside_an_interval_and_what_the_setting_allows(axis, value, expected):
    assert {pbt.explore(axis, value, lambda x: x <= 1, np.random.default_rng(seed)) for seed in range(20)} == expected


def test_the_schedules_follow_the_weights_and_not_the_member():
    described = read(["sweep=pbt", "algorithm.lr=1,2,3"])
    described.rounds = Rounds(interval_env_steps=10, until=40, perturbed=["algorithm.lr"])
    a, b, c = (described.add({"algorithm.lr": lr})[0] for lr in "123")
    for member, env_steps, source, lr in [(a, 10, c, "6"), (b, 20, a, "12"), (a, 30, c, "1.5")]:
        member.takeovers.append(Takeover(env_steps=env_steps, source=source.name, setting={"algorithm.lr": lr}))
    assert json.loads(pbt.as_schedules(described, b)["algorithm.lr"]) == [[0, 3], [10, 3], [11, 6], [20, 6], [21, 12]]
    falling = json.loads(pbt.as_schedules(described, b, lr_factor=[[0, 1], [40, 0]])["algorithm.lr"])
    assert falling == [[0, 3], [10, 2.25], [11, 4.35], [20, 3], [21, 5.7], [40, 0]]


def test_the_history_of_a_best_policy_ends_where_it_was_saved():
    member = read(["sweep=pbt", "algorithm.lr=1,2"]).add({"algorithm.lr": "1"})[0]
    member.takeovers = [Takeover(env_steps=end, own_env_steps=end + 7, source="x", setting={}) for end in (300, 600)]
    assert [len(pbt.as_of(member, env_steps).takeovers) for env_steps in (307, 400, 607, 900)] == [0, 1, 1, 2]


def test_a_takeover_brings_weights_and_optimiser_and_leaves_the_replay_and_counts():
    weak, strong = (str(train(f"seed={seed}", f"stop.env_steps={500 + 300 * seed}").run_dir) for seed in range(2))
    before, theirs = (load_checkpoint(run_dir, "latest").snapshot for run_dir in (weak, strong))
    assert take_over(weak, strong, 500) and take_over(weak, strong, 500)
    after = load_checkpoint(weak, "latest").snapshot
    np.testing.assert_equal((after.weights, after.learner), (theirs.weights, theirs.learner))
    assert (after.counters, after.parts) == (before.counters, before.parts) and before.counters != theirs.counters
    assert take_over(weak, strong, 800) and load_checkpoint(weak, "latest").snapshot.counters.env_steps == 800
    for run_dir in (weak, strong):
        Path(run_dir, "checkpoints", "state-9000.safetensors").write_bytes(b"damaged")
    assert take_over(weak, strong, 900) and load_checkpoint(weak, "latest").snapshot.counters.env_steps == 900


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm.lr=1e-4,1e-3", "network.hidden=[8],[16]"], "network.hidden changes the network's shape"),
        (["algorithm.dueling=true,false"], "algorithm.dueling changes the network's shape"),
        (["algorithm=apex_dqn,r2d2"], "they share algorithm"),
        (["algorithm.lr=1e-3"], "this population has one"),
        (["algorithm.lr=interval(1e-4,1e-3)", "sweep.num_samples=1"], "this population has one"),
        (["algorithm.lr=1e-4,1e-3", "stop.env_steps=null"], "Set stop.env_steps"),
        (["algorithm.lr=1e-4,1e-3", "sweep.interval_env_steps=5000"], "makes 1 of the"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(overrides, message):
    with pytest.raises(ConfigError, match=message):
        sweep.start([*PBT, *overrides])
    assert not Path("sweep").exists()


def test_a_killed_population_resumes_and_prints_the_winners_history():
    # The second member diverges in its first round.
    words = [*PBT, "algorithm.lr=1e-3,1e30", "sweep.interval_env_steps=500"]
    with started("-m", *words) as (process, family):
        wait_until(lambda: Path("sweep/sweep.json").exists() and record.load(Path("sweep")).rounds.until > 500)
        family()
        os.killpg(process.pid, signal.SIGKILL)
    done = subprocess.run([*COMMAND, "resume", "sweep"], capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    sound, diverged = members = record.load(Path("sweep")).trials
    assert (diverged.takeovers[0].env_steps, diverged.takeovers[0].source) == (500, sound.name)
    assert diverged.takeovers[0].setting["algorithm.lr"] in ("0.0005", "0.002")
    for member in members:
        config = yaml.safe_load(Path("sweep", member.name, "config.yaml").read_text())
        assert config["algorithm"]["lr"] == float(member.current["algorithm.lr"])
        assert rows_of(f"sweep/{member.name}")[-1]["num_env_steps_sampled_lifetime"] >= 1500

    rerun = shlex.split(done.stdout.partition("rerun its history with: ")[2].splitlines()[0])
    assert rerun[-1].startswith("algorithm.lr=[[0,0.001]")
    assert "schedules/lr" in rows_of(train(*rerun[1:]).run_dir)[-1]
    runs = load_runs(["sweep"])[0]
    assert sorted(run.settings["algorithm.lr"] for run in runs) == [1e-3, 1e30]
    figure = next(svg for name, svg in make_report(runs).files.items() if "setting-1" in name)
    assert sound.name in figure and diverged.name in figure


@pytest.mark.slow
def test_a_member_that_meets_the_goal_after_a_round_ends_the_population(capsys):
    paid = ["env=gym", "env.id=tiny_envs:Endless-v0", "+env.kwargs.reward=1", "evaluation.max_episode_steps=1"]
    sweep.start([*PBT, *paid, "algorithm.lr=1e-4,1e-3", "sweep.interval_env_steps=500", "stop.eval_return=1"])
    assert record.load(Path("sweep")).rounds.until == 500
    assert "no clear winner" in capsys.readouterr().out
