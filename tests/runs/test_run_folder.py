"""What an inline run leaves behind."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from builders import make_job
from running import rows_of, summary_of, train

import rlpipe
from rlpipe.runtime.reporter import Reporter
from rlpipe.spec.metrics import Tally
from rlpipe.spec.reports import Counters, Progress
from rlpipe.store.checkpoints import load_checkpoint
from rlpipe.store.folder import new_run_dir

PROMISED = """timestamp time_total_s num_env_steps_sampled_lifetime num_env_steps_trained_lifetime num_updates_lifetime
env_runners/episode_return_mean env_runners/episode_len_mean env_runners/num_healthy env_runners/policy_lag
env_runners/wait_fraction learners/loss learners/wait_fraction evaluation/episode_return_mean replay/size
replay/bytes"""
CORRIDOR = ["env=gym", "env.id=tiny_envs:Corridor-v0"]
FIXTURES = Path(__file__).parent.parent / "data" / "format-1"


def weights(run_dir, which="latest"):
    return np.concatenate([a.ravel() for a in load_checkpoint(run_dir, which).snapshot.weights.values()])


def test_a_run_leaves_its_config_metrics_and_summary():
    result = train(*CORRIDOR, "env.info_keys=[room]", "stop.env_steps=1e3")
    assert result.run_dir.parent.parent == Path.cwd() / "outputs"
    assert result.run_dir.name.endswith("-apex_dqn-Corridor-v0")
    config = yaml.safe_load((result.run_dir / "config.yaml").read_text())
    assert (config["stop"]["env_steps"], config["replay"]["capacity"]) == (1000, 200_000)
    rows, summary = rows_of(result.run_dir), summary_of(result.run_dir)
    assert all(set(PROMISED.split()) <= set(row) for row in rows)
    assert rows[-1] == result.metrics == summary["metrics"]
    assert (summary["status"], summary["reason"]) == ("finished", "stop.env_steps")
    assert summary["num_parameters"] == (4 * 16 + 16) + 2 * 16 + (16 * 2 + 2) + (16 + 1)
    assert summary["versions"]["torch"] and set(summary["git"]) == {"commit", "dirty"}
    last = result.metrics
    assert last["num_env_steps_sampled_lifetime"] == last["replay/size"] == 11 * 96  # fragments of 4 x 24 steps
    assert last["num_env_steps_trained_lifetime"] == 4 * (11 * 96 - 200)
    assert (last["env_runners/episode_len_mean"], last["env_runners/info/room"]) == (3, 12)
    assert last["evaluation/env_steps"] == 11 * 96
    assert 0 < abs(last["learners/q_mean"]) < 3  # the corridor's whole return


@pytest.mark.parametrize("algorithm", ["apex_dqn", pytest.param("r2d2", marks=pytest.mark.slow)])
def test_one_seed_gives_the_same_weights_twice_and_another_does_not(algorithm):
    settings = [f"algorithm={algorithm}", "evaluation.every_env_steps=500", "cluster.num_env_runners=2"]
    first, again, other = (weights(train(*settings, f"seed={seed}").run_dir) for seed in (3, 3, 4))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_an_infinite_argument_of_the_environment_is_saved_as_it_was_given():
    run_dir = train("env=gym", "env.id=tiny_envs:Troubled-v0", "+env.kwargs.steps=inf", "stop.env_steps=50").run_dir
    assert load_checkpoint(run_dir).config["env"]["kwargs"] == {"steps": np.inf}


def test_snapshots_are_kept_and_found_by_their_step():
    run_dir = train("checkpoint.snapshot_every_env_steps=500").run_dir
    for step in (500, "1000", "1.5e3"):
        saved = load_checkpoint(run_dir, step).snapshot
        assert 0 <= saved.counters.env_steps - float(step) < 128
    assert not load_checkpoint(run_dir, 500).snapshot.learner
    assert "optimizer/0/exp_avg" in load_checkpoint(run_dir, "latest").snapshot.learner
    with pytest.raises(rlpipe.ConfigError, match="no checkpoint 700.\n.*500, 1000, 1500"):
        rlpipe.load_policy(run_dir, 700)


def test_a_period_shorter_than_a_fragment_skips_no_snapshot():
    run_dir = train(*CORRIDOR, "checkpoint.snapshot_every_env_steps=40", "stop.env_steps=192").run_dir
    assert {path.stem for path in run_dir.glob("checkpoints/snap*")} == {f"snapshot-{n}" for n in (40, 80, 120, 160)}


def test_runs_that_start_in_the_same_second_get_folders_of_their_own():
    assert len({new_run_dir(make_job()) for _ in range(5)}) == 5


def test_a_run_stops_at_the_first_evaluation_that_reaches_the_goal():
    run_dir = train(*CORRIDOR, "stop.eval_return=3", "stop.env_steps=1e5", "evaluation.every_env_steps=100").run_dir
    *before, last = (row["mean"] for row in rows_of(run_dir, "evaluations"))
    assert last == 3 and 3 not in before
    assert summary_of(run_dir)["reason"] == "stop.eval_return"


def test_a_run_stops_at_its_time_limit():
    result = train("stop.env_steps=null", "stop.time_s=0.5")
    assert result.metrics["time_total_s"] >= 0.5
    assert summary_of(result.run_dir)["reason"] == "stop.time_s"


def test_init_from_starts_at_the_other_runs_policy():
    source = train().run_dir
    assert np.array_equal(weights(train(f"init_from={source}", "seed=1").run_dir, 0), weights(source, "best"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "Troubled-v0 raised RuntimeError: the simulator broke"),
        ("undefined", "reward that is NaN"),
        ("huge", "diverged"),
    ],
)
def test_a_failure_names_its_source_and_keeps_the_last_good_checkpoint(fault, message):
    env = ["env=gym", "env.id=tiny_envs:Troubled-v0", f"+env.kwargs.fault={fault}", "+env.kwargs.steps=200"]
    env += ["+env.max_restarts=0", "algorithm.normalize_rewards=false"]
    with pytest.raises(rlpipe.RunError, match=message):
        train(*env, "run_dir=run", "checkpoint.every_s=0.001", "evaluation.every_env_steps=300")
    assert summary_of("run")["status"] == "failed"
    assert "Traceback" in Path("run/error.txt").read_text()
    assert load_checkpoint("run", "latest").snapshot.counters.updates > 0
    assert np.isfinite(weights("run")).all()
    assert len(list(Path("run/checkpoints").glob("state-*"))) == 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-10], "damaged"),
        (lambda data: data[:-8] + b"\xff" * 8, "wrong checksum"),
        (lambda data: data.replace(b'"format_version":"1"', b'"format_version":"9"'), "format version 9"),
    ],
)
def test_a_checkpoint_that_cannot_be_trusted_is_refused(spoil, message):
    best = Path(shutil.copytree(FIXTURES / "apex_dqn", "run")) / "checkpoints" / "best.safetensors"
    best.write_bytes(spoil(best.read_bytes()))
    with pytest.raises(rlpipe.ConfigError, match=message):
        rlpipe.load_policy("run")


@pytest.mark.parametrize("algorithm", ["apex_dqn", "r2d2", "r2d2_with_replay", "ppo", "apex_dpg"])
@pytest.mark.parametrize("which", ["best", "latest", 500])
def test_a_run_folder_of_format_1_acts_as_it_did_when_saved(algorithm, which):
    expected = json.loads((FIXTURES / "expected.json").read_text())
    policy = rlpipe.load_policy(FIXTURES / algorithm, which)
    outcome = [[np.sum(policy.act(np.float32(obs), reward=1.0)), policy.last_value] for obs in expected["observations"]]
    np.testing.assert_allclose(outcome, expected[algorithm][str(which)], rtol=1e-4)


def test_a_policy_names_the_shape_that_it_takes():
    with pytest.raises(ValueError, match=r"takes obs of shape \(4,\), and got \(2, 5\)"):
        rlpipe.load_policy(FIXTURES / "apex_dqn").act(np.zeros((2, 5)))


def test_a_rows_return_counts_every_episode_since_the_last_and_at_least_the_last_hundred():
    reporter = Reporter(2)

    def row_after(*fragments):
        for returns in fragments:
            (tally := Tally()).add_episodes(returns, [1] * len(returns))
            reporter.add_progress(Progress(Counters(reporter.counters.time_s + 1), tally, {}))
        return reporter.next_row()["env_runners/episode_return_mean"]

    assert [row_after([10] * 300, [20] * 300), row_after([0] * 25), row_after()] == [15, 15, 15]
    assert row_after([0] * 25) == 10


def test_every_evaluation_is_in_a_row_and_the_last_row_keeps_the_rate_of_training():
    result = train("algorithm=ppo", "evaluation.every_env_steps=256")
    steps = [row["env_steps"] for row in rows_of(result.run_dir, "evaluations")]
    assert len(steps) > 4 and {row["evaluation/env_steps"] for row in rows_of(result.run_dir)} - {None} == set(steps)
    assert result.metrics["env_steps_per_s"] > 0
