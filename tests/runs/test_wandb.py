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
from tensorboardX.proto.event_pb2 import Event
from wandb_server import DEFAULT_HOST, LOGINS, wandb_server

import rlpipe
from rlpipe.runtime.loggers import recorder, wandb_run
from rlpipe.runtime.loggers import threads as loggers
from rlpipe.runtime.loggers.threads import Loggers
from rlpipe.spec.config import Experiment

STEPS, RETURN = "num_env_steps_sampled_lifetime", "evaluation/episode_return_mean"
# Logs as a trial does: FIRST and LAST step, then how it ends.
LIFE = f"""
import json, os, sys, time, yaml
from rlpipe.spec.config import Experiment
from rlpipe.runtime.loggers.threads import Loggers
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
if sys.argv[3] == "patient":
    while not any("http" in note or "offline" in note for note in loggers.notes):
        time.sleep(0.1)
        if any("still trying" in note for note in loggers.notes):
            print(flush=True)
loggers.close(failed=False)
print(*loggers.notes, sep="\\n")
"""
# Rows 1 to 300, on a disk of its own that is full from row FIRST to row LAST.
FULL_DISK = f"""
import contextlib, json, os, shutil, subprocess, sys, time, yaml
from rlpipe.spec.config import Experiment
from rlpipe.runtime.loggers.threads import Loggers
config = Experiment(**yaml.safe_load(open("run/config.yaml")))
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", "run"], check=True)
import wandb
loggers, lines = None, []
for step in range(1, 301):
    if step == int(sys.argv[1]):
        while loggers and not os.path.exists("run/wandb/latest-run/files/requirements.txt"):
            time.sleep(0.1)
        with contextlib.suppress(OSError), open("run/filler", "wb") as file:
            file.write(bytes(5_000_000))
    if step == int(sys.argv[2]):
        time.sleep(3)
        os.unlink("run/filler")
    loggers = loggers or Loggers(config)
    lines.append({{"timestamp": time.time(), "{STEPS}": step}} | {{f"metric {{n}}": n for n in range(30)}})
    loggers.log(lines[-1])
with open("run/metrics.jsonl", "w") as file:
    file.writelines(json.dumps(row) + "\\n" for row in lines)
loggers.close(failed=False)
print(*loggers.notes, sep="\\n")
shutil.copytree("run", "kept", symlinks=True)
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


def sync(server, *arguments):
    command = [sys.executable, "-m", "wandb", "sync", *arguments]
    environment = os.environ | server.environment | {"WANDB_ERROR_REPORTING": "false"}
    subprocess.run(command, check=True, env=environment, timeout=PATIENCE_S)


def printed_folders(notes):
    return shlex.split(notes.rpartition("with: wandb sync")[2])


def points(run_dir, tag):
    """Of TensorBoard's files, in which a record is its length, a checksum, the event and a checksum."""
    data, found = b"".join(path.read_bytes() for path in sorted(Path(run_dir, "tensorboard").iterdir())), []
    while data:
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
    return found


def write_history(rows):
    Path("run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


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
        assert {
            name: row[name] for name in row if row[name] is not None and "evaluation" not in name
        }.items() <= copy.items()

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


def test_each_evaluation_is_drawn_once_at_its_own_step_and_a_resume_does_not_repeat_it():
    def row(steps, evaluated_at, score):
        evaluation = {"evaluation/env_steps": evaluated_at, RETURN: score, f"policies/prey/{RETURN}": -score}
        return {"timestamp": steps, STEPS: steps, "evaluation/of_a_callback": steps} | evaluation

    config = empty_run()
    config = config.model_copy(update={"logger": config.logger.model_copy(update={"tensorboard": True})})
    write_history([row(10, 4, 1), row(11, 4, 1)])
    resumed = Loggers(config)
    for values in [row(20, 4, 1), row(30, 24, 2), row(40, 28, 2), row(50, 28, 2)]:
        resumed.log(values)
    resumed.close(failed=False)
    drawn = [(row["evaluation/env_steps"], row[RETURN]) for row in history("run") if RETURN in row]
    assert drawn == [(4, 1), (24, 2), (28, 2)]
    assert {metric.step_metric for metric in records("run", "metric") if metric.name.endswith(RETURN)} == {
        "evaluation/env_steps"
    }
    assert points("run", RETURN) == [(24, 2), (28, 2)]
    assert points("run", f"policies/prey/{RETURN}") == [(24, -2), (28, -2)]
    assert f"policies/prey/{RETURN}" in {metric.name for metric in records("run", "metric")}
    assert points("run", "evaluation/of_a_callback") == [(20, 20), (30, 30), (40, 40), (50, 50)]


def test_online_mode_without_a_login_says_that_it_logs_offline(monkeypatch):
    monkeypatch.delenv("WANDB_MODE", raising=False)
    config = empty_run()
    unknown = Loggers(config.model_copy(update={"logger": config.logger.model_copy(update={"mode": "online"})}))
    unknown.close(failed=False)
    assert "has no login, and logs offline" in unknown.notes[0]


def test_a_long_history_that_wandb_lacks_is_thinned(monkeypatch):
    monkeypatch.setattr(wandb_run, "_MOST_ROWS", 4)
    config = empty_run()
    write_history({"timestamp": step, STEPS: step} for step in range(1000, 4001))
    Loggers(config).close(failed=False)
    assert [row[STEPS] for row in history("run")] == [1000, 2000, 3000, 4000]


def test_an_offline_resume_logs_only_its_own_rows_though_the_synced_folder_is_gone():
    config = empty_run()
    write_history({"timestamp": step, STEPS: step} for step in (1, 2))
    Loggers(config).close(failed=False)
    shutil.rmtree("run/wandb")
    write_history({"timestamp": step, STEPS: step} for step in (1, 2, 3))
    Loggers(config).close(failed=False)
    assert [row[STEPS] for row in history("run")] == [3]


def test_a_killed_run_continues_its_curve_with_the_rows_that_wandb_had_not_written():
    config = empty_run()
    with subprocess.Popen([sys.executable, "-c", LIFE, "1", "3", "killed"], stdin=subprocess.PIPE) as process:
        wait_until(lambda: list(Path("run").glob("wandb/offline-run-*/*.wandb")) or process.poll())
    assert process.returncode == -9
    (killed,) = Path("run").glob("wandb/offline-run-*/*.wandb")
    killed.unlink()  # its writer may live a moment longer
    killed.write_bytes(b":W&B")
    killed = killed.parent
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


@pytest.mark.parametrize("by_file", [False, True])
def test_wandbs_own_switch_turns_it_off(by_file, monkeypatch):
    if by_file:
        Path("wandb").mkdir()
        Path("wandb/settings").write_text("[default]\nmode = disabled\n")
    else:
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


def test_a_run_with_a_login_goes_online_and_the_server_gets_its_config_and_rows():
    config = empty_run()
    with wandb_server() as server:
        notes = live(1, 2, **server.environment)
    assert notes.startswith(f"wandb: {server.url}/team/rlpipe/runs/{server.run['name']}") and "offline" not in notes
    assert [row[STEPS] for row in server.history] == [1, 2]
    assert json.loads(server.run["config"])["algorithm"]["value"]["batch_size"] == config.algorithm["batch_size"]
    assert not list(Path("run").glob("wandb/offline-run-*"))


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
        sync(server, *printed_folders(notes))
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


@pytest.mark.slow
def test_a_server_that_is_slow_to_answer_still_gets_the_run():
    empty_run()
    with wandb_server() as server:
        server.awake.clear()
        command, environment = [sys.executable, "-c", LIFE, "1", "2", "patient"], os.environ | server.environment
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
            process.stdout.readline()  # after half a minute
            server.awake.set()
            assert "offline" not in process.communicate(timeout=PATIENCE_S)[0]
    assert [row[STEPS] for row in server.history] == [1, 2]


@pytest.mark.slow
def test_a_refused_key_makes_the_run_offline():
    empty_run()
    with wandb_server() as server:
        notes = live(1, 2, **server.environment | {"WANDB_API_KEY": "1" * 40})
    assert "could not go online" in notes and "401" in notes
    assert [row[STEPS] for row in history("run")] == [1, 2]


@pytest.mark.slow
def test_offline_lives_upload_as_one_curve_though_one_was_synced_before_and_one_ends_in_half_a_record():
    empty_run()
    with wandb_server() as server:
        sync(server, *printed_folders(live(1, 2)))
        cut = next(Path(printed_folders(live(3, 3000))[-1]).glob("*.wandb"))
        os.truncate(cut, cut.stat().st_size * 3 // 4)
        identity = json.loads(Path("run/wandb.json").read_text())
        Path("run/wandb.json").write_text(json.dumps(identity | {"logged_until": 0}))  # as a kill leaves it
        sync(server, *printed_folders(live(3001, 3002)))
    assert [row[STEPS] for row in server.history] == list(range(1, 3003))


@pytest.mark.slow
@pytest.mark.parametrize("online", [False, True])
@pytest.mark.parametrize("first", [1, 100])
def test_a_disk_that_is_full_for_some_seconds_costs_no_row_and_no_traceback(first, online):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    values = empty_run().model_dump(mode="json")
    Path("run/config.yaml").write_text(yaml.safe_dump(values | {"logger": values["logger"] | {"tensorboard": True}}))
    command = ["unshare", "-rm", sys.executable, "-c", FULL_DISK, str(first), "200"]
    with wandb_server() as server:
        environment = os.environ | (server.environment if online else {})
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=PATIENCE_S)
        errors = [line for line in done.stderr.splitlines() if "Loaded credentials" not in line]
        assert (done.returncode, errors) == (0, []) and "warning" not in done.stdout
        if not online:
            sync(server, *Path("kept").glob("wandb/offline-run-*"))
    assert [row[STEPS] for row in server.history] == list(range(1, 301))
    assert points("kept", STEPS) == [(step, step) for step in range(1, 301)]
