"""Whole sweeps, through the command and on real Ray."""

import json
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import tiny_envs
import yaml
from running import COMMAND, PATIENCE_S, SMALL, alive, rows_of, started, summary_of, wait_until

from rlpipe.api import sweep
from rlpipe.compat.forks import fork_server
from rlpipe.compat.ray_local import local_ray
from rlpipe.sweeps import record
from rlpipe.sweeps.search import Tried, next_setting

STEPS, SCORE = "num_env_steps_sampled_lifetime", "evaluation/episode_return_mean"
SWEEP = ["-m", *SMALL, "cluster=inline", "logger=none", "run_dir=sweep", "sweep.max_concurrent=2"]
TROUBLED = ["env=gym", "env.id=tiny_envs:Troubled-v0"]
# Every action pays the reward, so a trial's score is known in advance.
PAID = ["env=gym", "env.id=tiny_envs:Endless-v0", "evaluation.max_episode_steps=1"]


@pytest.fixture(autouse=True)
def _users_module():
    shutil.copy(tiny_envs.__file__, ".")


def run(*arguments, cwd=None):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=2 * PATIENCE_S, cwd=cwd)


def trial_folders():
    return [Path("sweep", trial["name"]) for trial in json.loads(Path("sweep/sweep.json").read_text())["trials"]]


def config_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def is_training(folder):
    return any(row[STEPS] for row in rows_of(folder))


def test_a_failing_trial_leaves_the_other_to_finish_and_the_exit_status_is_1():
    done = run(*SWEEP, *TROUBLED, "+env.kwargs.fault=raise,none")
    failed, finished = trial_folders()
    assert (failed.name, finished.name) == ("env.kwargs.fault=raise", "env.kwargs.fault=none")
    assert [summary_of(folder)["status"] for folder in (failed, finished)] == ["failed", "finished"]
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 2
    assert "1 of 2 trials failed" in done.stderr and "the simulator broke" in done.stderr
    table = [line.split() for line in done.stdout.splitlines() if line[:2] in ("1 ", "2 ")]
    assert [row[1] for row in table] == ["none", "raise"]
    assert float(table[0][2]) == pytest.approx(summary_of(finished)["score"]["mean"], rel=1e-3)


def test_asha_stops_a_lagging_trial_and_optuna_learns_from_the_scores(capsys):
    """The two sweeps share one start of Ray, which takes longer than their trials do."""
    common = [*SWEEP[1:], *PAID, "sweep.max_concurrent=1"]
    asha = [*common, "sweep=asha", "sweep.search=grid", "sweep.grace_env_steps=100", "+env.kwargs.reward=2,1"]
    # The better trial reaches the goal. The worse one never does, so only ASHA can end it in time.
    asha += ["evaluation.every_env_steps=100", "stop.eval_return=2", "stop.env_steps=null", f"stop.time_s={PATIENCE_S}"]
    optuna = [*common, "sweep=optuna", "sweep.num_samples=3", "stop.env_steps=10", "+env.kwargs.reward=interval(0,1)"]
    with fork_server(True, "rlpipe.runtime.ray.preload"), local_ray(num_cpus=1, num_gpus=0):
        sweep.start(asha)
        sweep.start([*optuna, "run_dir=optuna"])

    better, worse = trial_folders()
    assert (summary_of(better)["reason"], summary_of(worse)["reason"]) == ("stop.eval_return", "stopped early")
    assert rows_of(worse, "evaluations")[-1]["env_steps"] == summary_of(worse)["metrics"][STEPS]
    assert "1 stopped early" in capsys.readouterr().out

    searched = record.load(Path("optuna"))
    first, second, third = (trial.setting for trial in searched.trials)
    scores = [summary_of(f"optuna/{trial.name}")["score"]["mean"] for trial in searched.trials]
    assert scores == pytest.approx([float(setting["+env.kwargs.reward"]) for setting in (first, second, third)])
    # The first two settings are random. The third follows from their scores, and would differ if those were swapped.
    assert third == next_setting(searched, [Tried(first, scores[0]), Tried(second, scores[1])])
    assert third != next_setting(searched, [Tried(first, scores[1]), Tried(second, scores[0])])


@pytest.mark.slow
def test_the_printed_command_repeats_the_winner_exactly():
    done = run(*SWEEP, "algorithm=apex_dqn,r2d2", "seed=0,1")
    assert (done.returncode, done.stderr) == (0, "")
    folders = trial_folders()
    groups = [config_of(folder)["logger"]["group"] for folder in folders]
    assert groups == ["sweep:algorithm=apex_dqn"] * 2 + ["sweep:algorithm=r2d2"] * 2
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("rerun the best with: rlpipe"))
    words = shlex.split(line)[5:]
    assert run(*words, "run_dir=again").returncode == 0
    winner = Path("sweep", ",".join(words[-2:]))
    assert rows_of("again", "evaluations")[-1]["returns"] == rows_of(winner, "evaluations")[-1]["returns"]


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["inline", "local"])
def test_trials_run_side_by_side_and_an_interrupt_saves_each(cluster):
    with started(*SWEEP, f"cluster={cluster}", "stop.env_steps=null", "seed=0,1,2") as (process, family):
        both = [Path(f"sweep/seed={seed}") for seed in (0, 1)]
        wait_until(lambda: all(map(is_training, both)))
        learners = {one["pid"] for path in both for one in json.loads((path / "workers.json").read_text())}
        family()
        os.killpg(process.pid, signal.SIGINT)
        out, _ = process.communicate(timeout=PATIENCE_S)
        assert process.returncode == 130 and "rlpipe resume" in out
        assert len(learners) == (2 if cluster == "inline" else 6)
        assert [summary_of(folder)["status"] for folder in both] == ["interrupted"] * 2
        assert not Path("sweep/seed=2").exists()
        wait_until(lambda: not alive(family()))


@pytest.mark.slow
def test_a_killed_sweep_resumes_from_anywhere_and_a_finished_one_extends(tmp_path_factory):
    slow = [*TROUBLED, "+env.kwargs.delay=0.005", "checkpoint.every_s=1", "stop.env_steps=1000"]
    with started(*SWEEP, *slow, "sweep.max_concurrent=1", "seed=0,1,2") as (process, family):
        wait_until(lambda: sum(bool(row[STEPS]) for row in rows_of("sweep/seed=1")) >= 2)
        family()
        process.kill()
        wait_until(lambda: not alive(family()))
    assert not Path("sweep/seed=1/summary.json").exists()
    first, cut = Path("sweep/seed=0/metrics.jsonl").read_bytes(), rows_of("sweep/seed=1")
    done = run("resume", str(Path("sweep").absolute()), "sweep.max_concurrent=2", cwd=tmp_path_factory.mktemp("other"))
    assert done.returncode == 0, done.stderr
    assert "seed=1: resumed" in done.stdout and "seed=2: started" in done.stdout
    assert Path("sweep/seed=0/metrics.jsonl").read_bytes() == first
    assert rows_of("sweep/seed=1")[0] == cut[0]
    assert [summary_of(folder)["status"] for folder in trial_folders()] == ["finished"] * 3

    assert run("resume", "sweep", "stop.env_steps=1200").returncode == 0
    assert all(1200 <= summary_of(folder)["metrics"][STEPS] < 1400 for folder in trial_folders())


@pytest.mark.slow
def test_trials_that_cannot_be_resumed_fail_alone_and_start_anew_once_deleted():
    assert run(*SWEEP, *PAID, "stop.env_steps=300", "seed=0,1,2").returncode == 0
    damaged, deleted, whole = trial_folders()
    for path in damaged.glob("checkpoints/state-*"):
        path.write_bytes(b"damaged")
    for path in deleted.glob("checkpoints/state-*"):
        path.unlink()
    mistaken = run("resume", "sweep", "stop.env_steps=600", "network.hidden=[3]")
    assert mistaken.returncode == 2 and "network's shape" in mistaken.stderr
    done = run("resume", "sweep", "stop.env_steps=600")
    assert done.returncode == 1 and "2 of 3 trials failed" in done.stderr and "delete its folder" in done.stdout
    assert [summary_of(folder)["metrics"][STEPS] >= 600 for folder in trial_folders()] == [False, False, True]
    assert "2 of 3 trials failed" in run("resume", "sweep").stderr
    for folder in (damaged, deleted):
        shutil.rmtree(folder)
    assert run("resume", "sweep").returncode == 0
    assert all(summary_of(folder)["metrics"][STEPS] >= 600 for folder in (damaged, deleted, whole))


@pytest.mark.slow
def test_a_trial_whose_process_dies_is_failed_and_the_next_one_runs():
    with started(*SWEEP, "sweep.max_concurrent=1", "cluster.max_restarts=0", "stop.env_steps=null,500") as (process, _):
        doomed = Path("sweep/stop.env_steps=null")
        wait_until(lambda: is_training(doomed))
        os.kill(json.loads((doomed / "workers.json").read_text())[0]["pid"], signal.SIGKILL)
        _, errors = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 1 and "process died" in errors
    assert [summary_of(folder)["status"] for folder in trial_folders()] == ["failed", "finished"]


@pytest.mark.slow
def test_asha_stops_the_worse_trial_which_still_saves_and_evaluates():
    asha = ["sweep=asha", "sweep.search=grid", "sweep.max_concurrent=1", "sweep.grace_env_steps=1000"]
    limits = ["stop.env_steps=null", "stop.time_s=12", "evaluation.every_env_steps=500"]
    done = run(*SWEEP, *PAID, *asha, *limits, "+env.kwargs.reward=2,1")
    assert done.returncode == 0, done.stderr
    better, worse = trial_folders()
    assert (summary_of(better)["reason"], summary_of(worse)["reason"]) == ("stop.time_s", "stopped early")
    assert rows_of(worse, "evaluations")[-1]["env_steps"] == summary_of(worse)["metrics"][STEPS]
    assert "1 stopped early" in done.stdout


@pytest.mark.slow
def test_optuna_asks_with_the_results_so_far_and_a_resume_searches_on():
    optuna = ["sweep=optuna", "sweep.num_samples=3", "sweep.max_concurrent=1", "stop.env_steps=100"]
    rewards = {}
    for mode in ("max", "min"):
        shutil.rmtree("sweep", ignore_errors=True)
        assert run(*SWEEP, *PAID, *optuna, f"sweep.mode={mode}", "+env.kwargs.reward=interval(0,1)").returncode == 0
        rewards[mode] = [config_of(folder)["env"]["kwargs"]["reward"] for folder in trial_folders()]
    assert rewards["max"][:2] == rewards["min"][:2] and rewards["max"][2] != rewards["min"][2]
    assert run("resume", "sweep", "sweep.num_samples=4").returncode == 0
    assert [summary_of(folder)["status"] for folder in trial_folders()] == ["finished"] * 4


@pytest.mark.slow
def test_a_sweep_at_a_url_resumes_with_no_local_file(tmp_path_factory):
    bucket = tmp_path_factory.mktemp("bucket")
    assert run(*SWEEP, f"run_dir=file://{bucket}", "algorithm=apex_dqn,ppo").returncode == 0
    shutil.rmtree("outputs")
    (bucket / "algorithm=ppo/summary.json").unlink()
    done = run("resume", f"file://{bucket}")
    assert done.returncode == 0, done.stderr
    assert "algorithm=ppo: resumed" in done.stdout and "algorithm=apex_dqn:" not in done.stdout
    assert summary_of(bucket / "algorithm=ppo")["status"] == "finished"


@pytest.mark.slow
def test_an_existing_cluster_runs_what_it_has_room_for_and_refuses_what_never_fits():
    with local_ray(num_cpus=6, num_gpus=0):
        import ray

        existing = [*SWEEP[:-1], "cluster=existing", f"cluster.address={ray.get_runtime_context().gcs_address}"]
        done = run(*existing, *PAID, "cluster.num_env_runners=1", "seed=0,1")
        assert done.returncode == 0, done.stderr
        assert "2 trials at a time" in done.stdout
        assert [summary_of(folder)["metrics"][SCORE] for folder in trial_folders()] == [1, 1]
        done = run(*existing, "run_dir=large", "cluster.num_threads_per_learner=9", "cluster.placement_timeout_s=2")
    assert done.returncode == 1 and "CPUs to start, and the cluster has 6" in done.stderr
