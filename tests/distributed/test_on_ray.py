"""Whole runs through Ray Tune, started as a user starts them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_envs
from running import COMMAND, PATIENCE_S, SMALL, alive, rows_of, started, summary_of, wait_until, wandb_records
from tensorboardX.proto.event_pb2 import Event

import rlpipe
from rlpipe.store.checkpoints import load_checkpoint

TROUBLED = [*SMALL, "env=gym", "env.id=maze:Troubled-v0", "logger=none", "run_dir=run", "stop.env_steps=null"]
SAMPLED, TRAINED = "num_env_steps_sampled_lifetime", "num_env_steps_trained_lifetime"


@pytest.fixture(autouse=True)
def _users_folder(_apart_from_the_user, monkeypatch):
    Path("mes données").mkdir()
    monkeypatch.chdir("mes données")
    shutil.copy(tiny_envs.__file__, "maze.py")


def wait_for_updates(process):
    wait_until(lambda: process.poll() is not None or sum(row[TRAINED] > 0 for row in rows_of("run")) >= 2)
    assert process.poll() is None, process.communicate()


def test_a_run_learns_holds_its_ratio_and_logs_to_wandb_and_tensorboard():
    settings = ["env=gym", "env.id=maze:Corridor-v0", "cluster.num_env_runners=2", "stop.env_steps=1e4"]
    command = [*COMMAND, *SMALL, *settings, "run_dir=été 1", "logger.tags=[first]"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    assert [line for line in done.stderr.splitlines() if "workers share" not in line] == []
    assert "wandb sync" in done.stdout and "ray" not in done.stdout.replace(str(Path.cwd()), "").lower()
    rows = rows_of("été 1")
    assert rows[-1][TRAINED] / rows[-1][SAMPLED] == pytest.approx(4, rel=0.05)
    assert (rows[-1]["evaluation/episode_return_mean"], rows[-1]["env_runners/num_healthy"]) == (3, 2)
    assert rows[-1]["env_runners/policy_lag"] > 0  # the learner went on while the runners acted
    assert rlpipe.load_policy("été 1").act(10) == 6

    records = list(wandb_records("été 1"))
    history = [
        {"/".join(i.nested_key) or i.key: i.value_json for i in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    assert [json.loads(row[SAMPLED]) for row in history] == [row[SAMPLED] for row in rows]
    assert any(r.metric.glob_name == "*" and r.metric.step_metric == SAMPLED for r in records)
    run = next(r.run for r in records if r.HasField("run"))
    assert (run.project, list(run.tags)) == ("rlpipe", ["first"])
    assert json.loads({item.key: item.value_json for item in run.config.update}["env"])["id"] == "maze:Corridor-v0"

    (path,) = Path("été 1/tensorboard").iterdir()
    data, events = path.read_bytes(), []
    while data:  # a record is its length, a checksum, the event and a checksum
        size = int.from_bytes(data[:8], "little")
        events.append(Event.FromString(data[12 : 12 + size]))
        data = data[16 + size :]
    points = [
        (e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "evaluation/episode_return_mean"
    ]
    assert points[-1] == (rows[-1][SAMPLED], 3)


@pytest.mark.parametrize("signum", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_an_interrupt_saves_and_leaves_no_process_and_slow_runners_hold_the_learner_back(signum):
    with started(*TROUBLED, "+env.kwargs.delay=0.003", "cluster.num_env_runners=1") as (process, family):
        wait_for_updates(process)
        workers = json.loads(Path("run/workers.json").read_text())
        assert sorted(worker["role"] for worker in workers) == ["env_runner", "evaluator", "learner"]
        assert len({worker["pid"] for worker in workers} & {member.pid for member in family()}) == 3
        os.killpg(process.pid, signum)
        out, err = process.communicate(timeout=PATIENCE_S)
        assert (process.returncode, "Traceback" in err) == (128 + signum, False)
        assert alive(family()) == []
    last = rows_of("run")[-1]
    assert summary_of("run")["status"] == "interrupted"
    assert load_checkpoint("run", "latest").snapshot.counters.env_steps == last[SAMPLED]
    assert last[TRAINED] == pytest.approx(4 * (last[SAMPLED] - 200), abs=4 * 96)  # to within one fragment
    assert "interrupted" in out


@pytest.mark.slow
def test_an_environments_exception_ends_the_run_with_its_source():
    command = [*COMMAND, *TROUBLED, "+env.kwargs.fault=raise", "+env.kwargs.steps=200", "+env.max_restarts=0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 1
    assert "Troubled-v0 raised RuntimeError: the simulator broke (maze.py:" in done.stderr
    assert "Traceback" not in done.stderr and "maze.py" in Path("run/error.txt").read_text()
    assert load_checkpoint("run", "latest").snapshot.counters.updates > 0


@pytest.mark.slow
def test_a_script_trains_twice_on_an_environment_that_only_it_has_registered():
    Path("script.py").write_text(f"""
import os, gymnasium, maze, ray, rlpipe
class Mine(maze.Corridor): pass
gymnasium.register("Mine-v0", Mine)
for algorithm in ("algorithm=apex_dqn", "algorithm=r2d2"):
    result = rlpipe.train([algorithm, *{[*SMALL, "env=gym", "env.id=Mine-v0", "logger=none"]}], quiet=True)
    print(result.metrics["env_runners/episode_len_mean"], ray.is_initialized(), "RAY_AUTH_TOKEN" in os.environ)
""")
    env = os.environ | {"TMPDIR": str(Path.cwd())}  # too long for Ray's sockets
    output = subprocess.check_output([sys.executable, "script.py"], text=True, env=env, timeout=PATIENCE_S)
    assert output == "3.0 False False\n" * 2


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["local", "central"])
def test_masks_are_obeyed_and_learnt_by_two_learners(inference):
    shutil.copy(Path(tiny_envs.__file__).with_name("small.py"), "cues.py")
    env = ["env=gym", "env._target_=cues.MaskedApart", "env.action_mask=info", "+env.max_restarts=0"]
    cluster = ["cluster.num_env_runners=2", "cluster.num_learners=2", f"cluster.inference={inference}"]
    command = [
        *COMMAND,
        *SMALL,
        *env,
        *cluster,
        "algorithm.gamma=0",
        "logger=none",
        "run_dir=run",
        "stop.env_steps=5e3",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0 and "mask" not in done.stderr, done.stderr
    assert rows_of("run")[-1]["evaluation/episode_return_mean"] == 10
