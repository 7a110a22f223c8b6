"""Continuing inline runs, from folders and from S3."""

import errno
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from running import rows_of, summary_of, train, wait_until

import rlpipe
from rlpipe.api.train import run
from rlpipe.config.resume import resumed_job
from rlpipe.learning.loop import LearnerLoop
from rlpipe.runtime.inline import InlineRunners
from rlpipe.store import locks, saver
from rlpipe.store.buckets import Store
from rlpipe.store.checkpoints import load_checkpoint, read_checkpoint, state_paths
from rlpipe.store.claims import claimed

SAMPLED, TRAINED, SIZE = "num_env_steps_sampled_lifetime", "num_env_steps_trained_lifetime", "replay/size"
CORRIDOR = ["env=gym", "env.id=tiny_envs:Corridor-v0", "run_dir=run", "stop.env_steps=960"]
FIXTURES = Path(__file__).parent.parent / "data" / "format-1"


def resume(place, *overrides):
    return run(resumed_job(str(place), overrides), quiet=True).metrics


def contents(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def is_one_sequence(rows):
    columns = [[row[key] for row in rows] for key in (SAMPLED, TRAINED, "time_total_s", "num_episodes_lifetime")]
    return all(column == sorted(column) for column in columns)


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm.optimizer=rmsprop"],
        ["algorithm=r2d2"],
        ["algorithm=apex_dpg", "env=pendulum"],
        ["algorithm=sac", "env=pendulum"],
    ],
)
def test_a_restored_learner_makes_the_updates_that_the_saved_one_would_have(settings):
    train(*settings, "run_dir=run", "stop.env_steps=300")
    job = resumed_job("run", ["stop.env_steps=700"])

    def after_updates(loop):
        (trainee,) = loop.trainees.values()
        trainee.learner.scales.fit_observations = lambda env_steps: None  # rows that are not pooled yet are not saved
        for _ in range(5):
            trainee.feed.may_train([trainee.feed.status()])  # as the loop does, so that it knows what is owed
            trainee.update(env_steps=700)
        return trainee.learner.get_state() | trainee.learner.get_policy()

    with claimed(job):
        first = LearnerLoop(job, InlineRunners(job))
        first.advance(np.inf)
        saved = first.checkpoint()
        expected = after_updates(first)
        second = LearnerLoop(job, InlineRunners(job))
        second.restore(saved)
    found = after_updates(second)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=1e-4, atol=1e-6, err_msg=name)


def test_a_finished_run_goes_on_from_a_moved_folder_with_its_replay_and_its_ratio():
    first = train(*CORRIDOR).metrics
    Path("run").rename("moved")
    last = resume("moved", "stop.env_steps=1920", "cluster.num_env_runners=2")
    assert (last[SAMPLED], last[SIZE]) == (1920, 1920)
    assert last[TRAINED] - first[TRAINED] == pytest.approx(4 * 960, abs=32)  # no second warm-up
    assert is_one_sequence(rows_of("moved")) and not Path("run").exists()
    used = {name for path in state_paths(Path("moved")) for name in read_checkpoint(path).snapshot.parts[0]["files"]}
    assert set(Store("moved").names("checkpoints/replay")) == used


def test_steps_whose_learning_was_lost_go_back_to_the_budget_and_the_schedules():
    first = train(*CORRIDOR, "algorithm=ppo", "checkpoint.every_s=null", "algorithm.lr=[[0,1e-3],[1920,0]]").metrics
    state_paths(Path("run"))[-1].unlink()  # as if the run had been killed before it saved
    last = resume("run")
    assert (last[SAMPLED], last["num_env_steps_lost_lifetime"]) == (2 * first[SAMPLED], first[SAMPLED])
    assert last["schedules/lr"] == first["schedules/lr"] > 0
    assert last["num_updates_lifetime"] == 2 * first["num_updates_lifetime"] and is_one_sequence(rows_of("run"))


def test_an_on_policy_run_resumes():
    first = train(*CORRIDOR, "algorithm=ppo").metrics
    assert resume("run", "stop.env_steps=1920")["num_updates_lifetime"] == 2 * first["num_updates_lifetime"]


@pytest.mark.parametrize("victim", ["state", "replay"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_it_is_used(victim, capsys):
    train(*CORRIDOR, "checkpoint.every_s=null")
    resume("run", "stop.env_steps=1920")
    path = state_paths(Path("run"))[-1]
    if victim == "replay":
        path = Path("run", read_checkpoint(path).snapshot.parts[0]["chunks"][-1]["name"])
    path.write_bytes(path.read_bytes()[:-20])
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"half a')
    assert load_checkpoint("run", "latest").snapshot.counters.env_steps == (960 if victim == "state" else 1920)
    last = resume("run", "stop.env_steps=2016")
    assert "is damaged" in capsys.readouterr().err
    assert (last[SAMPLED], last["num_env_steps_lost_lifetime"], last[SIZE]) == (2016 + 960, 960, 2016)
    assert [path.stem for path in state_paths(Path("run"))] == ["state-960", "state-2976"]
    assert is_one_sequence(rows_of("run"))


@pytest.mark.parametrize("change", ["delete", "algorithm.n_step=5"])
def test_a_replay_that_is_gone_or_does_not_fit_is_refilled_before_learning(change, capsys):
    first = train(*CORRIDOR).metrics
    if change == "delete":
        shutil.rmtree("run/checkpoints/replay")
    last = resume("run", "stop.env_steps=1152", *[change] * (change != "delete"))
    assert (last[SIZE], last[TRAINED]) == (192, first[TRAINED])
    assert "refill" in capsys.readouterr().err


def test_a_full_disk_leaves_the_last_checkpoint_whole(monkeypatch):
    train(*CORRIDOR)
    before, fsync = contents("run/checkpoints"), os.fsync

    def full(descriptor):
        if "checkpoints" in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(saver, "PATIENCE_S", 0.1)
    with pytest.raises(rlpipe.RunError, match="No space left"):
        resume("run", "stop.env_steps=1920", "checkpoint.every_s=0.01")
    assert contents("run/checkpoints") == before
    monkeypatch.setattr(os, "fsync", fsync)
    assert resume("run", "stop.env_steps=2016")[SIZE] > 960


def test_what_cannot_be_resumed_is_refused_and_changes_nothing():
    train(*CORRIDOR)
    before = contents()
    for override, message in [
        ("network.hidden=[8]", "change the network's shape"),
        ("algorithm.optimizer=rmsprop", "optimiser does not fit"),
        ("env.id=CartPole-v1", "spaces of CartPole-v1"),
        ("algorithm=r2d2", "keeps its algorithm"),
        ("stop.env_step=5", "Did you mean env_steps"),
        ("cluster=existing cluster.address=127.0.0.1:1", "cannot reach a Ray cluster at 127.0.0.1:1"),
        ("transport=redis transport.url=redis://127.0.0.1:1", "cannot reach Redis"),
    ]:
        with pytest.raises(rlpipe.ConfigError, match=message):
            resume("run", *override.split())
    assert contents() == before
    with pytest.raises(rlpipe.ConfigError, match="holds no run"):
        resume("nowhere")
    path = state_paths(Path("run"))[-1]
    path.write_bytes(path.read_bytes().replace(b'"format_version":"2"', b'"format_version":"9"'))
    with pytest.raises(rlpipe.ConfigError, match="format version 9"):
        resume("run")


def test_a_run_whose_states_were_deleted_is_refused_with_a_hint_that_a_shell_can_read():
    train(*CORRIDOR, "run_dir=bob's run")
    for path in state_paths(Path("bob's run")):
        path.unlink()
    with pytest.raises(rlpipe.ConfigError, match="files are gone") as refusal:
        resume("bob's run")
    (hint,) = shlex.split(str(refusal.value).rpartition("with ")[2])
    train(*CORRIDOR, hint, "stop.env_steps=10")


def test_a_config_that_was_edited_by_hand_is_read_as_hydra_would_or_its_fault_is_named():
    train(*CORRIDOR, "logger.name='12e45'")
    text = Path("run/config.yaml").read_text()
    for old, new, message in [
        (
            "  env_steps: 960",
            "\tenv_steps: 960",
            rf"not valid YAML.*line {text[: text.index('  env_steps')].count(chr(10)) + 1},",
        ),
        ("init_from: null\n", "", "lacks the key init_from"),
        ("  gamma:", "  gama:", "Did you mean gamma"),
        ("  num_learners: 1\n", "", "cluster.num_learners is missing"),
        (text, "", "lacks the key seed"),
    ]:
        Path("run/config.yaml").write_text(text.replace(old, new))
        with pytest.raises(rlpipe.ConfigError, match=message):
            resume("run")
    edited = text.replace("env_steps: 960", "env_steps: 5e4").replace("\n", "\r\n")
    Path("run/config.yaml").write_text(edited, encoding="utf-8-sig")
    config = resumed_job("run", []).config
    assert (config.stop.env_steps, config.logger.name) == (50_000, "12e45")


def test_the_best_policy_stands_on_the_same_task_and_is_ranked_anew_on_another():
    best, first = "evaluation/best_return_mean", ["env=gym", "env.id=tiny_envs:Corridor-v0", "run_dir=run"]
    assert train(*first, "+env.kwargs.reward=100", "stop.env_steps=3000").metrics[best] == 300
    Path("run/evaluations.jsonl").unlink()
    assert resume("run", "stop.env_steps=3100", "env.max_restarts=5")[best] == 300
    steps = load_checkpoint("run").snapshot.counters.env_steps
    assert resume("run", "stop.env_steps=3300", "env.kwargs.reward=1")[best] == load_checkpoint("run").mean == 3
    assert load_checkpoint("run", steps).mean == 300


def test_a_resume_clears_half_written_files_and_reads_only_the_end_of_the_history():
    first = train(*CORRIDOR).metrics
    rows = Path("run/metrics.jsonl").read_bytes()
    with Path("run/metrics.jsonl").open("wb") as file:
        file.seek(2**36)  # a hole, which takes no disk and could not be read
        file.write(b"\n" + rows + b'{"half')
    Path("run/checkpoints/.state-5.safetensors.partial").touch()
    assert resume("run", "stop.env_steps=1056")["num_episodes_lifetime"] > first["num_episodes_lifetime"]
    assert not list(Path("run").rglob("*.partial"))


def test_two_jobs_never_hold_one_run():
    train(*CORRIDOR)
    with claimed(resumed_job("run", [])), pytest.raises(rlpipe.ConfigError, match="another process is running"):
        resume("run")


@pytest.mark.parametrize("name", ["apex_dpg", "apex_dqn", "ppo", "r2d2", "r2d2_with_replay"])
def test_a_run_folder_of_release_b20af2c_resumes(name):
    state = load_checkpoint(shutil.copytree(FIXTURES / name, "run"), "latest").snapshot
    last = resume("run", f"stop.env_steps={state.counters.env_steps + 400}")
    assert last["num_updates_lifetime"] > state.counters.updates
    if any("files" in part for part in state.parts):
        assert last[SIZE] == last[SAMPLED]


@pytest.fixture
def bucket(monkeypatch):
    import boto3

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}
    for name, value in (settings | {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:

            def answers():
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", port)) == 0

            wait_until(answers)
            boto3.client("s3").create_bucket(Bucket="results")
            yield "s3://results"
        finally:
            server.kill()


def test_a_run_on_s3_is_scored_and_resumed_with_no_local_file(bucket, monkeypatch):
    url = f"{bucket}/my run"
    local = rlpipe.load_policy(train(*CORRIDOR, f"run_dir={url}").run_dir)
    shutil.rmtree("outputs")
    fetched = rlpipe.load_policy(url)
    assert (fetched.act(10), fetched.last_value) == (local.act(10), local.last_value)
    with pytest.raises(rlpipe.ConfigError, match="already holds a run"):
        train(f"run_dir={url}")
    with pytest.raises(rlpipe.ConfigError, match="cannot reach s3://missing/run"):
        train("run_dir=s3://missing/run")
    monkeypatch.setattr(locks, "_RENEW_S", 0.2)
    with locks.leased(url, "elsewhere"), pytest.raises(rlpipe.ConfigError, match="another process is running"):
        resume(url)
    assert resume(url, "stop.env_steps=1920")[SIZE] == 1920
    store = Store(url)
    assert is_one_sequence([json.loads(line) for line in store.read("metrics.jsonl").splitlines()])
    assert json.loads(store.read("summary.json")) == summary_of("outputs/remote/results/my run")
    assert sum("state-" in name for name in store.names()) == 2


def test_checkpoints_that_the_bucket_has_missed_are_set_aside_by_a_resume(tmp_path, capsys):
    url = f"file://{tmp_path}/bucket/run"
    local = train(*CORRIDOR, f"run_dir={url}").run_dir
    shutil.copytree("bucket", "before the outage")
    resume(url, "stop.env_steps=1920")
    shutil.rmtree("bucket")
    shutil.copytree("before the outage", "bucket")
    Path("bucket/run/checkpoints/.state-1920.safetensors.partial").touch()
    resume(url, "stop.env_steps=1792")
    (aside,) = Path(local).glob(".not-uploaded-*")
    assert str(aside) in capsys.readouterr().err
    assert load_checkpoint(aside, "latest").snapshot.counters.env_steps == 1920
