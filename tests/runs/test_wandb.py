"""Reads back the files that the real wandb client writes."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import cv2
import pytest
import yaml
from running import COMMAND, PATIENCE_S, SMALL, rows_of, summary_of, train, wait_until, wandb_records
from wandb_server import DEFAULT_HOST, LOGINS, wandb_server

import rlpipe
from rlpipe.core.config import Experiment
from rlpipe.runs.loggers import recorder
from rlpipe.runs.loggers import threads as loggers
from rlpipe.runs.loggers.threads import Loggers

STEPS = "num_env_steps_sampled_lifetime"
# Logs as a trial does: FIRST and LAST step, then how it ends.
LIFE = f"""
import json, os, sys, time, yaml
from rlpipe.core.config import Experiment
from rlpipe.runs.loggers.threads import Loggers
loggers = Loggers(Experiment(**yaml.safe_load(open("run/config.yaml"))))
for step in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
    row = {{"timestamp": time.time(), "{STEPS}": step}}
    with open("run/metrics.jsonl", "a") as file:
        print(json.dumps(row), file=file)
    loggers.log(row)
assert "torch" not in sys.modules
if sys.argv[3] == "killed":
    sys.stdin.read()
    os.kill(os.getpid(), 9)
loggers.close(failed=False)
print(*loggers.notes, sep="\\n")
"""


def unpacked(items):
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


def records(run_dir, kind):
    return [getattr(record, kind) for record in wandb_records(run_dir) if record.HasField(kind)]


def history(run_dir):
    return [unpacked(record.item) for record in records(run_dir, "history")]


def config_of(run_dir):
    return Experiment(**yaml.safe_load(Path(run_dir, "config.yaml").read_text()))


def empty_run():
    """The config of a run that logs to wandb, in a folder with nothing else."""
    values = config_of(train("stop.env_steps=10").run_dir).model_dump(mode="json")
    values |= {"run_dir": str(Path("run").absolute()), "logger": values["logger"] | {"wandb": True}}
    Path("run").mkdir()
    Path("run/config.yaml").write_text(yaml.safe_dump(values))
    return Experiment(**values)


def live(first, last, **environment):
    command = [sys.executable, "-c", LIFE, str(first), str(last), "closed"]
    return subprocess.check_output(command, text=True, timeout=PATIENCE_S, env=os.environ | environment)


def test_an_offline_run_holds_the_history_config_group_video_and_best_policy(monkeypatch, capsys):
    monkeypatch.setattr(recorder, "_SHORTEST_RUN_S", 0)
    monkeypatch.setattr(recorder, "_LIMIT_AT_END_S", PATIENCE_S)
    monkeypatch.setattr(loggers, "_CLOSE_S", PATIENCE_S)
    rlpipe.train(["cluster=inline", *SMALL, "run_dir=my run", "logger.name=first", "logger.group=ours"])
    (home,) = Path("my run").absolute().glob("wandb/offline-run-*")
    (command,) = [line.partition("with: ")[2] for line in capsys.readouterr().out.splitlines() if "wandb sync" in line]
    assert shlex.split(command) == ["wandb", "sync", str(home)]

    run = records("my run", "run")[0]
    config = unpacked(run.config.update)
    assert (run.display_name, run.run_group, config["seed"]) == ("first", "ours", 0)
    assert (config["algorithm"]["name"], config["algorithm"]["batch_size"]) == ("ApexDQN", 32)
    logged = history("my run")
    for row, copy in zip(rows_of("my run"), logged, strict=True):
        assert {name: value for name, value in row.items() if value is not None}.items() <= copy.items()

    assert logged[-1]["evaluation/video._type"] == "video-file"
    played, frame = cv2.VideoCapture(str(home / "files" / logged[-1]["evaluation/video.path"])).read()
    assert played and frame.shape == (400, 600, 3) and frame.std() > 0

    (artifact,) = [artifact for artifact in records("my run", "artifact") if artifact.type == "model"]
    (entry,) = artifact.manifest.contents
    assert "best" in artifact.aliases
    assert Path(entry.local_path).read_bytes() == Path("my run/checkpoints/best.safetensors").read_bytes()
    Path("downloaded/checkpoints").mkdir(parents=True)
    shutil.copy(entry.local_path, Path("downloaded", entry.path))
    assert rlpipe.load_policy("downloaded").act([0, 0, 0, 0]) in (0, 1)


def test_seeds_share_a_group_and_other_settings_do_not():
    folders = [
        train("logger=wandb", "stop.env_steps=10", other).run_dir for other in ("seed=0", "seed=1", "algorithm.lr=1")
    ]
    first, second, other = (records(folder, "run")[0] for folder in folders)
    assert first.run_group == second.run_group != other.run_group
    assert first.run_group.startswith("ApexDQN-CartPole-v1-") and first.run_id != second.run_id
    assert not list(Path("outputs").rglob("*.webm"))  # too short for a video


def test_a_killed_run_continues_its_curve_with_the_rows_that_wandb_had_not_written():
    config = empty_run()
    with subprocess.Popen([sys.executable, "-c", LIFE, "1", "3", "killed"], stdin=subprocess.PIPE) as process:
        wait_until(lambda: list(Path("run").glob("wandb/offline-run-*/*.wandb")) or process.poll())
    assert process.returncode == -9
    (killed,) = Path("run").glob("wandb/offline-run-*")
    Path("run/videos").mkdir()
    Path("run/videos/2.webm").write_bytes(b"from the first restart_count")

    resumed = Loggers(config)
    ladder = {"0/epsilon": 0.4, "0/episode_return_mean": 5, "1/epsilon": 0.01, "1/episode_return_mean": 9}
    resumed.log({STEPS: 4} | {f"env_runners/ladder/{name}": value for name, value in ladder.items()})
    resumed.log({STEPS: 5, "env_runners/ladder/0/epsilon": 0.4})  # no episode ended since the row before
    resumed.close(failed=True)
    logged = history("run")
    assert [(row["_step"], row[STEPS]) for row in logged] == [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5)]
    assert [row[STEPS] for row in logged if "evaluation/video.path" in row] == [2]
    assert killed.name.endswith(records("run", "run")[0].run_id)
    assert records("run", "exit")[0].exit_code == 1
    (table,) = Path("run").glob(f"wandb/offline-run-*/files/{logged[-1]['return_by_epsilon_table.path']}")
    assert json.loads(table.read_text()) == {"columns": ["epsilon", "return"], "data": [[0.01, 9], [0.4, 5]]}


def test_wandbs_own_switch_turns_it_off(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr(loggers, "WandbRun", lambda *arguments: 1 / 0)
    off = Loggers(empty_run())
    off.close(failed=False)
    assert off.notes == []


def test_a_logger_that_is_stuck_holds_up_neither_training_nor_the_other_logger(monkeypatch, capsys):
    released = threading.Event()
    monkeypatch.setattr(loggers, "WandbRun", lambda *arguments: released.wait() and 1 / 0)
    monkeypatch.setattr(loggers, "_CLOSE_S", 1)
    try:
        rlpipe.train(["cluster=inline", *SMALL, "run_dir=run"])
    finally:
        released.set()
    assert summary_of("run")["status"] == "finished"
    assert "warning: wandb did not finish" in capsys.readouterr().err
    wait_until(lambda: any(STEPS.encode() in path.read_bytes() for path in Path("run/tensorboard").glob("*")))


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOGINS)
def test_every_kind_of_login_goes_online(kind):
    empty_run()
    with wandb_server() as server:
        notes = live(1, 2, **server.proxy, **server.log_in(kind, Path.home()))
    assert "offline" not in notes
    assert [row[STEPS] for row in server.history] == [1, 2]
    assert server.hosts - {server.url.removeprefix("http://")} == (set() if kind == "self-hosted" else {DEFAULT_HOST})


@pytest.mark.slow
def test_online_a_resumed_run_sends_only_what_the_server_lacks():
    empty_run()
    with wandb_server() as server:
        live(1, 2, **server.environment)
        live(3, 4)  # offline
        assert "wandb: http://127.0.0.1" in live(5, 6, **server.environment)
    assert [(row["_step"], row[STEPS]) for row in server.history] == [(step - 1, step) for step in range(1, 7)]
    assert not list(Path("run").glob("wandb/offline-run-*"))


@pytest.mark.slow
def test_with_the_server_down_a_run_logs_offline_and_the_printed_command_uploads_it():
    empty_run()
    with wandb_server() as server:
        server.down = True
        live(1, 2, **server.environment)
        notes = live(3, 4, **server.environment)
        assert "could not go online" in notes
        server.down = False
        command = [sys.executable, "-m", *shlex.split(notes.rpartition("with: ")[2])]
        environment = os.environ | server.environment | {"WANDB_ERROR_REPORTING": "false"}
        subprocess.run(command, check=True, env=environment, timeout=PATIENCE_S)
    assert [row[STEPS] for row in server.history] == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_run_whose_server_goes_down_trains_on_and_ends():
    command = [*COMMAND, "cluster=inline", *SMALL, "run_dir=run", "stop.env_steps=null", "stop.time_s=15"]
    with wandb_server() as server:
        environment = os.environ | server.environment
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
            try:
                next(line for line in process.stdout if line.startswith("wandb: http"))
                server.down, rows_before = True, len(rows_of("run"))
                output = process.communicate(timeout=PATIENCE_S)[0]
            finally:
                process.kill()
    assert (process.returncode, summary_of("run")["status"]) == (0, "finished")
    assert len(rows_of("run")) > rows_before
    assert "wandb sync --include-online" in output
