"""Environments that hang, exit or start processes, and consoles and signals that come and go."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import small
from running import COMMAND, PATIENCE_S, SMALL, alive, rows_of, started, summary_of, train, wait_until

import rlpipe
from rlpipe.cli.commands.eval import main as evaluate
from rlpipe.store.checkpoints import load_checkpoint

SAMPLED = "num_env_steps_sampled_lifetime"
RUN = [*SMALL, "env=gym", "logger=none", "run_dir=run", "cluster=inline"]


@pytest.fixture(autouse=True)
def _users_folder(_apart_from_the_user):
    shutil.copy(small.__file__, "cases.py")


def on(name, *overrides):
    return train("env=gym", f"env._target_=small.{name}", "run_dir=run", *overrides)


def test_an_environment_that_raises_at_each_episodes_last_step_fails_training_and_scoring():
    with pytest.raises(rlpipe.RunError, match="IndexError"):
        on("OffByOne", "stop.env_steps=100", "+env.max_restarts=2", "evaluation.episodes=2")
    with pytest.raises(rlpipe.RunError, match="IndexError"):
        evaluate(["run"])


def test_an_environment_that_calls_sys_exit_fails_the_run():
    with pytest.raises(rlpipe.RunError, match=r"by calling sys.exit\(\) \(small.py"):
        on("Exits")
    assert summary_of("run")["status"] == "failed"


@pytest.mark.parametrize(("call", "threaded"), [("step", False), ("close", False), ("step", True)])
def test_a_call_that_hangs_fails_an_inline_run_which_has_saved(call, threaded):
    with pytest.raises(rlpipe.RunError, match=f"environment's {call} has not returned for 0.5 s"):
        on("Hangs", f"+env.kwargs.call={call}", "cluster.timeout_s=0.5", f"env.threaded={threaded}")
    assert summary_of("run")["status"] == "failed"
    assert load_checkpoint("run", "latest").snapshot.counters.env_steps > 0


def test_a_copy_that_crashes_and_then_hangs_as_it_is_closed_fails_the_run():
    with pytest.raises(rlpipe.RunError, match="close has not returned"):
        on("Hangs", "+env.kwargs={call:close,raises:true}", "cluster.timeout_s=0.5")


def test_a_hang_ends_the_check_before_a_run_and_scoring_too():
    with pytest.raises(rlpipe.RunError, match="close has not returned"):
        on("Hangs", "+env.kwargs={call:close,after:0}", "cluster.timeout_s=0.5")
    on("Hangs", "cluster.timeout_s=0.5")
    with pytest.raises(rlpipe.RunError, match=r"step has not returned for 0.5 s \(small.py"):
        evaluate(["run", "env.kwargs.call=step", "env.kwargs.after=3"])


@pytest.mark.slow
def test_native_code_that_never_returns_ends_the_process_with_a_summary():
    hang = ["env._target_=cases.Hangs", "+env.kwargs={call:step,deaf:true}", "cluster.timeout_s=1"]
    done = subprocess.run([*COMMAND, *RUN, *hang], capture_output=True, text=True, timeout=PATIENCE_S)
    assert (done.returncode, summary_of("run")["status"]) == (1, "failed")
    assert "error: the environment's step has not returned" in done.stderr


@pytest.mark.parametrize("cluster", ["inline", pytest.param("local", marks=pytest.mark.slow)])
def test_a_killed_command_takes_the_environments_processes_along(cluster):
    forever = ["env._target_=cases.WithChildren", "stop.env_steps=null", f"cluster={cluster}"]
    with started(*(word for word in RUN if word != "cluster=inline"), *forever) as (process, family):
        wait_until(lambda: rows_of("run"))
        assert sum(member.name() == "sleep" for member in alive(family())) == 4 + 2
        process.kill()
        killed_at = time.monotonic()
        wait_until(lambda: not alive(family()))
        assert time.monotonic() - killed_at < 30
    rlpipe.resume("run", ["cluster=inline", "stop.env_steps=1", "env._target_=small.Cue"], quiet=True)


@pytest.mark.parametrize("nohup", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_closed_console_ends_nothing_and_a_hang_up_saves_unless_under_nohup(nohup, request):
    command = ["nohup"] * nohup + COMMAND
    request.addfinalizer(functools.partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL)))
    with started(*RUN, "env._target_=cases.Chatty", "stop.env_steps=null", command=command) as (process, _):
        process.stdout.readline()
        process.stdout.close()
        process.stderr.close()
        wait_until(lambda: rows_of("run") or process.poll() is not None)
        process.send_signal(signal.SIGHUP)
        if nohup:
            rows = len(rows_of("run"))
            wait_until(lambda: len(rows_of("run")) > rows + 3 or process.poll() is not None)
            process.terminate()
        assert process.wait(PATIENCE_S) == 128 + (signal.SIGTERM if nohup else signal.SIGHUP)
    summary = summary_of("run")
    assert summary["status"] == "interrupted" and "env_runners/num_env_restarts" not in summary["metrics"]
    assert load_checkpoint("run", "latest").snapshot.counters.env_steps == summary["metrics"][SAMPLED]


def test_a_run_that_starts_with_no_console_finishes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    assert summary_of(on("Cue", "stop.env_steps=10").run_dir)["status"] == "finished"


def test_too_few_open_files_are_named_before_ray_starts():
    command = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh", sys.executable, "-m", "rlpipe"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 2 and "error: this run needs" in done.stderr and "ulimit -n" in done.stderr


def test_a_run_leaves_the_callers_streams_variables_and_signals_as_they_were():
    def state():
        return sys.stdout, sys.stderr, [name for name in os.environ if "RLPIPE" in name], signal.getsignal(26)

    before = state()
    on("Cue", "stop.env_steps=10")
    assert state() == before
