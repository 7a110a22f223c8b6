"""Every call into an environment has a time limit, and a fault in one is shown with its place."""

import contextlib
import ctypes
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import stuck
from builders import make_experiment
from running import COMMAND, PATIENCE_S, SMALL, started, summary_of, train

from rlpipe import ConfigError, RunError
from rlpipe.acting.check import check
from rlpipe.cli.commands.eval import main as evaluate
from rlpipe.collector.worker import CollectorWorker, Recipe
from rlpipe.runtime.loggers.films import filming
from rlpipe.sources.opening import open_source
from rlpipe.sources.watchdog import watching
from rlpipe.spec.calls import Call
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.pickling import dumps
from rlpipe.store.checkpoints import load_checkpoint

RUN = [*COMMAND, *SMALL, "env=gym", "env._target_=stuck.Stuck", "logger=none", "run_dir=run"]


@pytest.fixture(autouse=True)
def _users_folder(_apart_from_the_user):
    shutil.copy(stuck.__file__, "stuck.py")


def config_of(target="stuck.Stuck", kind="gym", **settings) -> EnvConfig:
    return make_experiment(env={"id": None, "_target_": target, "kind": kind, **settings}).env


def hang_in(where):
    return rf"environment's {where} (has not returned for [\d.]+ s )?\(stuck.py:\d+\)"


def use(envs):
    with contextlib.closing(envs):
        envs.reset(0)
        envs.step({SOLE: np.zeros(2, int)})
        envs.call(Call("set_level", (1,), {}))


@pytest.mark.parametrize("where", ["constructor", "reset", "step", "set_level", "close"])
@pytest.mark.parametrize("form", ["copies", "threads", "game", "batch"])
def test_each_call_that_hangs_is_named_with_its_line(form, where):
    kwargs = {"where": where}
    with pytest.raises(RunError, match=hang_in(where)), watching(0.2):
        if form == "game":
            use(open_source(config_of("stuck.StuckGame", "pettingzoo", kwargs=kwargs), 1))
        elif form == "batch":
            use(open_source(config_of("stuck.StuckBatch", kwargs=kwargs), 2))
        else:
            use(open_source(config_of(kwargs=kwargs, threaded=form == "threads"), 2))


@pytest.mark.parametrize("form", [("stuck.Stuck",), ("stuck.StuckBatch",), ("stuck.StuckGame", "pettingzoo")])
def test_a_hang_in_render_is_named(form):
    config = config_of(*form, kwargs={"where": "render"})
    with pytest.raises(RunError, match=hang_in("render")), watching(0.2), filming(None, config, 0):
        pass


@pytest.mark.parametrize("where", ["constructor", "reset", "step", "close"])
def test_a_hang_in_a_collectors_worker_is_named(where):
    make, policy = dumps(lambda: stuck.Stuck(where)), dumps(lambda obs: obs)
    with pytest.raises(RunError, match=hang_in(where)), watching(0.2):
        (worker := CollectorWorker()).setup(Recipe(make, policy, 2, 0, "cpu", ".", ()), 0)
        worker.collect(1, 0, None)
        worker.close()


def test_a_hang_in_a_games_state_is_named_by_the_check():
    with pytest.raises(RunError, match=hang_in("state")):
        check(config_of("stuck.StuckGame", "pettingzoo", kwargs={"where": "state"}), 0.5, tries_two=True)


def test_native_code_that_holds_the_gil_is_interrupted():
    with pytest.raises(RunError, match=hang_in("set_level")), watching(0.2):
        use(open_source(config_of(kwargs={"where": "set_level", "how": "native"}), 2))


def test_the_limit_is_for_each_copy_and_for_nothing_but_the_environment(monkeypatch):
    monkeypatch.setattr(stuck.Stuck, "hang", lambda self, place: time.sleep(0.05))
    with watching(0.5):
        open_source(config_of(), 16).close()
        time.sleep(0.8)
    assert len(Path("made").read_text().split()) == 16


@pytest.mark.slow
def test_other_native_code_may_hold_the_gil_for_longer():
    with watching(0.2):
        deadline = time.monotonic() + 9
        while time.monotonic() < deadline:
            ctypes.PyDLL(None).sleep(9)
        use(envs := open_source(config_of(), 2))
    assert envs.specs[SOLE].actions.n == 2


@pytest.mark.parametrize(("where", "how"), [("constructor", "spin"), ("step", "native"), ("close", "sleep")])
def test_after_a_trial_copy_has_hung_no_other_is_made(where, how):
    with pytest.raises(RunError, match=hang_in(where)):
        check(config_of(kwargs={"where": where, "how": how}), 0.5, tries_two=False)
    assert Path("made").read_text() == "0\n"


@pytest.mark.slow
def test_a_command_that_is_suspended_for_longer_than_the_limit_goes_on():
    script = f"""if True:
        import sys, time
        sys.path.append({str(Path(stuck.__file__).parent)!r})
        import builders, stuck
        from rlpipe.sources import opening
        from rlpipe.sources import watchdog
        stuck.Stuck.hang = lambda self, place: print(flush=True) or [time.sleep(0.1) for _ in range(10)]
        config = builders.make_experiment(env=dict(id=None, _target_="stuck.Stuck")).env
        with watchdog.watching(3):
            opening.open_source(config, 1).close()"""
    with started("-c", script, command=[sys.executable]) as (process, _):
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        time.sleep(10)
        process.send_signal(signal.SIGCONT)
        assert (process.communicate(timeout=PATIENCE_S)[1], process.returncode) == ("", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cluster", "where", "how", "worker"),
    [
        ("inline", "close", "spin", 1),
        ("local", "constructor", "spin", 1),
        ("local", "set_level", "native", 1),
        ("local", "close", "spin", 1),
    ],
)
def test_a_hang_in_a_runner_ends_the_command_and_keeps_what_it_has_learnt(cluster, where, how, worker):
    hang = [f"+env.kwargs={{where:{where},how:{how},worker:{worker}}}", "cluster.timeout_s=8", f"cluster={cluster}"]
    hang += ["env.max_copies=null"]  # or the check's second copy, which is told that it is runner 1's, would hang first
    hang += ["callbacks=[{_target_:stuck.SetsLevel}]", "stop.env_steps=null"] * (where == "set_level")
    done = subprocess.run([*RUN, *hang], capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 1 and "replacing it" not in done.stderr
    assert re.search(f"error: .*{hang_in(where)}", done.stderr), done.stderr
    assert summary_of("run")["status"] == "failed"
    if where == "close":
        assert summary_of("run")["metrics"]["num_env_steps_sampled_lifetime"] >= 1500
        assert summary_of("run")["score"]["episodes"] > 0
        assert load_checkpoint("run", "latest").snapshot.counters.env_steps >= 1500


def test_an_evaluation_or_a_video_that_hangs_ends_the_command():
    train("env=gym", "env._target_=stuck.Stuck", "run_dir=run", "stop.env_steps=10", "cluster.timeout_s=1")
    with pytest.raises(RunError, match=hang_in("render")):
        evaluate(["run", "env.kwargs.where=render", "--video", "episode.gif"])
    with pytest.raises(RunError, match=hang_in("step")):
        evaluate(["run", "env.kwargs.where=step"])


@pytest.mark.slow
def test_on_ray_a_slow_close_may_finish():
    slow = "+env.kwargs={where:close,how:slow,worker:1}", "env.max_copies=null"  # no copy of the check's is slow
    train("env=gym", "env._target_=stuck.Stuck", *slow, "cluster=local")
    assert Path("returned").exists()


@pytest.mark.parametrize(
    ("settings", "error", "function"),
    [
        ({"target": "stuck.raises"}, ConfigError, "raises"),
        ({"target": "stuck.raises", "kwargs": {"kind": "OSError"}}, RunError, "raises"),
        ({"target": "stuck.raises", "kwargs": {"kind": "json"}}, ConfigError, "raises"),
        ({"target": "stuck.raises", "kind": "pettingzoo"}, ConfigError, "raises"),
        ({"target": None, "id": "Raises-v0", "kwargs": {"kind": "TypeError"}}, ConfigError, "raises"),
        ({"target": "stuck.makes_another"}, ConfigError, "makes_another"),
        ({"wrappers": ["stuck.raising_wrapper"]}, RunError, "raising_wrapper"),
    ],
)
def test_a_constructors_exception_is_shown_with_its_line_and_traceback(settings, error, function):
    config = config_of(**settings)
    with pytest.raises(error, match=r"^[^\n]*could not be created: [^\n]*\(stuck.py:\d+\)\n") as raised:
        open_source(config, 1)
    first_frame = str(raised.value).partition("Traceback (most recent call last):\n")[2].splitlines()[0]
    assert "stuck.py" in first_frame and first_frame.endswith(f"in {function}")
    assert "with kwargs" not in str(raised.value)  # Gymnasium's own message quotes them, credentials too


@pytest.mark.parametrize("settings", [{"target": "broken.Maze"}, {"target": None, "id": "broken:Maze-v0"}])
@pytest.mark.parametrize(("line", "cause"), [("{}['level']", "KeyError"), ("def (", "SyntaxError")])
def test_so_is_an_exception_in_the_import_of_its_module(settings, line, cause, monkeypatch):
    Path("broken.py").write_text(f"import os\n{line}\n")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(ConfigError, match=rf'(?s){cause}.*\n  File "[^\n]*broken.py", line 2'):
        open_source(config_of(**settings), 1)
