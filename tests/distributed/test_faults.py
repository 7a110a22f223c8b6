"""The fault table of docs/faults.md. Every run must still reach its return."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tiny_envs
from running import COMMAND, PATIENCE_S, SMALL, alive, rows_of, started, summary_of, wait_until

import rlpipe
from rlpipe.spec import metrics
from rlpipe.store.checkpoints import read_checkpoint, state_paths

EVERY_S = 2
RUN = [
    *(*SMALL, "env=gym", "env.id=maze:Troubled-v0", "+env.kwargs.delay=0.001", "logger=none", "run_dir=run"),
    *(
        "stop.env_steps=null",
        f"checkpoint.every_s={EVERY_S}",
        "cluster.timeout_s=20",
        "evaluation.every_env_steps=2000",
    ),
]
SAMPLED, UPDATES, TIME = "num_env_steps_sampled_lifetime", "num_updates_lifetime", "time_total_s"
EVALUATED = metrics.EVAL_STEPS


@pytest.fixture(autouse=True)
def _users_folder(_apart_from_the_user):
    shutil.copy(tiny_envs.__file__, "maze.py")


def last(key):
    return (rows_of("run") or [{}])[-1].get(key) or 0


def pids(role):
    return [w["pid"] for w in json.loads(Path("run/workers.json").read_text()) if w["role"] == role]


def wait_for(process, condition):
    wait_until(lambda: process.poll() is not None or condition())
    assert process.poll() is None, process.communicate()


def wait_for_learning(process, updates=100):
    goal = last(UPDATES) + updates
    wait_for(process, lambda: last(UPDATES) > goal)


def assert_little_is_unsaved():
    """The newest checkpoint is one interval old at most, and a slice or two."""
    trained_s = last(TIME)
    assert trained_s - read_checkpoint(state_paths(Path("run"))[-1]).snapshot.counters.time_s < 2 * EVERY_S


def finish(process, family):
    """Only a policy from after this call, and so after the fault, may earn the return."""
    wait_for_learning(process)
    steps = last(SAMPLED)
    wait_for(process, lambda: last(EVALUATED) > steps and last("evaluation/episode_return_mean") == 3)
    family()
    process.send_signal(signal.SIGTERM)
    _, err = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, "Traceback" in err) == (128 + signal.SIGTERM, False), err
    wait_until(lambda: not alive(family()))
    steps = [row[SAMPLED] for row in rows_of("run")]
    assert steps == sorted(steps)
    assert rlpipe.load_policy("run", "latest").act(10) == 6
    return err


def hit(process, role, signum, index=0):
    victim = psutil.Process(pids(role)[index])
    victim.send_signal(signum)
    count = len(pids(role))
    wait_for(process, lambda: len(pids(role)) == count and victim.pid not in pids(role) and not alive([victim]))


@pytest.mark.slow
def test_a_first_update_that_outlasts_the_timeout_is_no_frozen_learner():
    shutil.copy(Path(tiny_envs.__file__).with_name("own_parts.py"), ".")
    slow = ["algorithm._target_=own_parts.SlowToStart", "cluster.timeout_s=6", "cluster.max_restarts=0"]
    assert rlpipe.train([*SMALL, "logger=none", *slow], quiet=True).metrics[UPDATES] > 10


def test_a_killed_runner_evaluator_and_learner_are_replaced():
    with started(*RUN, "cluster.num_env_runners=2") as (process, family):
        wait_for_learning(process)
        learner = pids("learner")
        hit(process, "env_runner", signal.SIGKILL)
        hit(process, "evaluator", signal.SIGKILL)
        wait_for(process, lambda: (last("env_runners/num_restarts"), last("env_runners/num_healthy")) == (1, 2))
        assert pids("learner") == learner
        assert_little_is_unsaved()
        size = last("replay/size")
        hit(process, "learner", signal.SIGKILL)
        wait_for_learning(process, 1)
        assert last("replay/size") > size / 2 and last("learners/num_restarts") == 1
        err = finish(process, family)
    assert "env runner 0 died" in err and "the learner died" in err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "signum"), [("env_runner", signal.SIGSTOP), ("learner", signal.SIGSTOP), ("learner", signal.SIGKILL)]
)
def test_one_of_two_learners_or_runners_is_lost(role, signum):
    with started(*RUN, "cluster.num_learners=2") as (process, family):
        wait_for_learning(process)
        family()
        assert_little_is_unsaved()
        hit(process, role, signum, index=1)
        finish(process, family)
    assert last("learners/num_restarts") == (role == "learner")


@pytest.mark.slow
@pytest.mark.parametrize(("learners", "signum"), [(1, signal.SIGKILL), (2, signal.SIGSTOP)])
def test_a_lost_inference_server_is_replaced_and_the_learners_go_on(learners, signum):
    central = ["cluster.inference=central", "cluster.num_env_runners=3", f"cluster.num_learners={learners}"]
    with started(*RUN, *central, "algorithm=r2d2", "algorithm.sequence_length=4") as (process, family):
        wait_for_learning(process)
        assert max(row.get("env_runners/inference_batch_size") or 0 for row in rows_of("run")) > 4
        before = pids("learner")
        hit(process, "env_runner", signal.SIGKILL)
        hit(process, "inference", signum)
        wait_for(process, lambda: last("env_runners/num_restarts") >= 2 and last("env_runners/num_healthy") == 3)
        assert pids("learner") == before
        assert "an inference server" in finish(process, family)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Trainable", "rlpipe.compat.forks"])
def test_a_killed_trial_or_fork_server_costs_one_restart(name):
    with started(*RUN) as (process, family):
        wait_for_learning(process)
        (learner,) = pids("learner")
        (trial,) = [member for member in alive(family()) if name in " ".join(member.cmdline())]
        assert_little_is_unsaved()
        trial.kill()
        wait_for(process, lambda: pids("learner") not in ([], [learner]))
        finish(process, family)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["any", "saving"])
def test_a_killed_driver_leaves_no_process_and_resumes_with_two_learners(moment):
    with started(*RUN) as (process, family):
        wait_for_learning(process)
        refused = subprocess.run([*COMMAND, "resume", "run"], capture_output=True, text=True, timeout=PATIENCE_S)
        assert (refused.returncode, "another process" in refused.stderr) == (2, True)
        members = family()
        if moment == "saving":
            while not any(Path("run/checkpoints").glob(".state-*.partial")):
                assert process.poll() is None
            for member in alive(members):
                member.kill()
        process.kill()
        killed_at = time.monotonic()
        wait_until(lambda: not alive(members))
        assert time.monotonic() - killed_at < 30
    assert_little_is_unsaved()
    size = last("replay/size")
    with started("resume", "run", "cluster.num_learners=2") as (process, family):
        wait_for_learning(process, 1)
        assert last("replay/size") > size / 2
        finish(process, family)


@pytest.mark.slow
def test_a_frozen_trial_is_started_again():
    script = (
        "from rlpipe.runtime.ray import tune; tune._SILENT_START_UPS = 0.5; from rlpipe.cli.main import main; main()"
    )
    with started(*RUN, command=[sys.executable, "-c", script]) as (process, family):
        wait_for_learning(process)
        (learner,) = pids("learner")
        (trial,) = [member for member in alive(family()) if "Trainable" in " ".join(member.cmdline()[:1])]
        trial.suspend()
        wait_for(process, lambda: pids("learner") not in ([], [learner]))
        finish(process, family)


@pytest.mark.slow
def test_learners_are_brought_back_a_bounded_number_of_times():
    with started(*RUN, "cluster.max_restarts=1", "checkpoint.every_s=null") as (process, family):
        wait_for_learning(process)
        hit(process, "learner", signal.SIGKILL)
        os.kill(pids("learner")[0], signal.SIGKILL)
        _, err = process.communicate(timeout=PATIENCE_S)
        assert (process.returncode, summary_of("run")["status"]) == (1, "failed")
        assert "cluster.max_restarts" in err and alive(family()) == []


@pytest.mark.slow
def test_an_environment_that_always_kills_its_process_fails_the_run():
    command = [*COMMAND, *RUN, "+env.kwargs.fault=exit", "cluster.max_restarts=1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (done.returncode, "gave no fragment" in done.stderr) == (1, True), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "algorithm=apex_dqn cluster.num_learners=2",
        "algorithm=r2d2 cluster.num_learners=2 algorithm.sequence_length=4",
        "algorithm=agent57 cluster.num_learners=2 algorithm.gamma=0.99",
        "algorithm=ppo cluster.num_learners=2",
        "algorithm=ppo cluster.inference=central cluster.num_env_runners=2",
        "algorithm=ppo cluster.num_learners=4 cluster.num_envs_per_env_runner=50",
    ],
)
def test_several_learners_learn_cartpole(settings):
    command = [*COMMAND, *settings.split(), "logger=none", "run_dir=run", "stop.env_steps=2e6", "stop.eval_return=475"]
    subprocess.run(command, check=True, timeout=4 * PATIENCE_S)
    assert summary_of("run")["reason"] == "stop.eval_return"
    assert not last("learners/num_restarts") and not last("env_runners/num_restarts")
