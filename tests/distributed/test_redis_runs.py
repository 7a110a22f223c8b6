"""Whole runs through Redis, started as a user starts them."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import tiny_envs
from redis_server import PASSWORD, Server
from running import PATIENCE_S, SMALL, rows_of, started, summary_of, train, wait_until, wandb_records

from rlpipe import ConfigError

CORRIDOR = ["env=gym", "env.id=maze:Corridor-v0", "transport=redis", "run_dir=run"]
CORRIDOR += ["algorithm.lr=5e-3", "algorithm.gamma=0.5"]
HERE = ["env.id=tiny_envs:Corridor-v0"]  # in this process, which has registered the ids already
SAMPLED, TRAINED = "num_env_steps_sampled_lifetime", "num_env_steps_trained_lifetime"
HEALTHY, DROPPED = "env_runners/num_healthy", "transport/num_dropped"


@pytest.fixture
def server(_apart_from_the_user, tmp_path, monkeypatch):
    shutil.copy(tiny_envs.__file__, "maze.py")
    monkeypatch.delenv("RLPIPE_REDIS_PASSWORD", raising=False)
    with Server(tmp_path, PASSWORD) as server:
        yield server


def run(server, *overrides):
    return started(*SMALL, *CORRIDOR, f"transport.url={server.url}", "stop.env_steps=6000", *overrides)


def finish(process, status=0):
    output = "".join(process.communicate(timeout=PATIENCE_S))
    assert process.returncode == status, output
    assert PASSWORD[:4] not in output
    return output


def wait_for_steps(process, steps):
    wait_until(lambda: process.poll() is not None or any(row[SAMPLED] > steps for row in rows_of("run")))
    assert process.poll() is None, process.communicate()


def assert_learned_and_kept_the_secret():
    assert summary_of("run")["status"] == "finished"
    assert rows_of("run")[-1]["evaluation/episode_return_mean"] == 3
    files = [path for path in Path("run").rglob("*") if path.is_file() and path.suffix != ".safetensors"]
    assert [path for path in files if PASSWORD[:4].encode() in path.read_bytes()] == []


def test_an_unreachable_server_is_refused_before_anything_is_written(server):
    server.kill()
    with pytest.raises(ConfigError, match="cannot reach Redis") as caught:
        train(*CORRIDOR, *HERE, f"transport.url={server.url}")
    assert PASSWORD[:4] not in str(caught.value) and not Path("run").exists()


def test_a_run_in_one_process(server):
    train(*CORRIDOR, *HERE, f"transport.url={server.url}", "stop.env_steps=4000")
    assert_learned_and_kept_the_secret()


def test_masks_and_scales_reach_runners_through_the_server(server):
    env = ["env=gym", "env._target_=small.MaskedApart", "env.action_mask=info", "+env.max_restarts=0"]
    quick = ["algorithm.gamma=0", "algorithm.epsilon_base=0.4", "stop.env_steps=4000"]
    result = train(*env, "transport=redis", f"transport.url={server.url}", *quick)
    assert result.metrics["evaluation/episode_return_mean"] == 10 and result.metrics[DROPPED] == 0
    assert result.metrics["env_runners/episode_return_mean"] > 8


@pytest.mark.slow
def test_ray_runners_of_two_learners_hold_the_ratio(server):
    with run(server, "cluster.num_env_runners=2", "cluster.num_learners=2") as (process, _):
        finish(process)
    assert_learned_and_kept_the_secret()
    last = rows_of("run")[-1]
    assert last[TRAINED] / last[SAMPLED] == pytest.approx(4, rel=0.1)
    assert (last[HEALTHY], last[DROPPED]) == (2, 0) and not last.get("learners/num_restarts")


@pytest.mark.slow
@pytest.mark.parametrize(("cluster", "algorithm"), [("inline", "apex_dqn"), ("inline", "ppo"), ("local", "r2d2")])
def test_an_outside_actor_that_was_started_first_carries_a_run_alone(server, cluster, algorithm):
    with started("actor", "--url", server.url) as (actor, _):
        assert "waiting" in actor.stderr.readline()
        with run(server, f"cluster={cluster}", f"algorithm={algorithm}", "cluster.num_env_runners=0") as (process, _):
            finish(process)
        assert "the run has ended" in finish(actor)
    assert_learned_and_kept_the_secret()
    assert any(record.HasField("history") for record in wandb_records("run"))
    assert rows_of("run")[-1][HEALTHY] == 1


@pytest.mark.slow
def test_a_run_outlives_a_restart_of_redis_a_bad_message_and_a_killed_learner(server):
    slow = ["env.id=maze:Troubled-v0", "+env.kwargs.delay=0.002", "stop.env_steps=15000", "checkpoint.every_s=2"]
    with run(server, *slow, "cluster.num_env_runners=1", "logger=none") as (process, _):
        wait_for_steps(process, 500)
        server.kill()
        rows = len(rows_of("run"))
        wait_until(lambda: len(rows_of("run")) >= rows + 3)  # it reports on, with nothing coming in
        stalled = rows_of("run")[-1][SAMPLED]
        assert stalled == rows_of("run")[-2][SAMPLED]
        server.start()
        wait_for_steps(process, stalled)
        (inbox,) = server.client.keys("*:inbox:0")
        server.client.xadd(inbox, {"junk": "x"})
        wait_until(lambda: rows_of("run")[-1][DROPPED] == 1)
        workers = json.loads(Path("run/workers.json").read_text())
        os.kill(next(worker["pid"] for worker in workers if worker["role"] == "learner"), signal.SIGKILL)
        assert "dropped a message from Redis" in finish(process)
    assert_learned_and_kept_the_secret()


@pytest.mark.slow
def test_an_actor_follows_a_killed_run_through_its_resume(server, monkeypatch):
    settings = ["cluster=inline", "cluster.num_env_runners=0", "stop.env_steps=null", "checkpoint.every_s=1"]
    with started("actor", "--url", server.url) as (actor, _):
        with run(server, *settings, "logger=none") as (process, _):
            wait_for_steps(process, 1000)
        steps = rows_of("run")[-1][SAMPLED]
        with started("resume", "run") as (process, _):
            assert "RLPIPE_REDIS_PASSWORD" in finish(process, 2)
        monkeypatch.setenv("RLPIPE_REDIS_PASSWORD", PASSWORD)
        with started("resume", "run", f"stop.env_steps={steps + 6000}") as (process, _):
            finish(process)
        assert finish(actor).count("joined") == 2
    assert_learned_and_kept_the_secret()
