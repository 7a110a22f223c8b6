"""The Compose and Terraform files, judged by their own tools."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from launching import isolate, require, require_tools, serving
from running import PATIENCE_S, SMALL, rows_of, summary_of

pytestmark = pytest.mark.slow
LAUNCHERS = Path(__file__).parents[2] / "launchers"


def services(*names):
    require_tools("docker-compose")
    files = [f"--file={LAUNCHERS / 'docker' / name}" for name in names]
    return json.loads(subprocess.check_output(["docker-compose", *files, "config", "--format=json"]))["services"]


def test_compose_publishes_no_port_and_the_override_gives_the_learner_a_gpu():
    merged = services("compose.yaml", "compose.gpu.yaml")
    assert [name for name, service in merged.items() if "ports" in service] == []
    assert "cluster=gpu" in merged["learner"]["command"]
    assert merged["learner"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert [merged[name]["build"]["args"].get("DEVICE") for name in ("learner", "actor")] == ["cuda", None]
    assert Path(merged["actor"]["build"]["context"], merged["actor"]["build"]["dockerfile"]).is_file()


def test_the_services_own_commands_train_together(monkeypatch):
    isolate(monkeypatch)
    require_tools("redis-server")
    monkeypatch.setenv("RLPIPE_REDIS_PASSWORD", password := 'a "b" \\ $c')
    monkeypatch.setenv("ARGS", " ".join([*SMALL, "run_dir=run", "stop.env_steps=null", "stop.time_s=30"]))
    found = services("compose.yaml")

    def command(words):  # Compose prints $ doubled, and its network would resolve the host
        return [word.replace("$$", "$").replace("//redis:", "//127.0.0.1:") for word in words]

    redis, learner, actor = (command(found[name]["command"]) for name in ("redis", "learner", "actor"))
    assert password not in " ".join(redis + learner + actor)
    assert subprocess.run(redis, env=os.environ | {"RLPIPE_REDIS_PASSWORD": ""}, timeout=PATIENCE_S).returncode
    with serving(redis, 6379), contextlib.ExitStack() as stack:
        assert "NOAUTH" in subprocess.check_output(["redis-cli", "ping"], text=True)
        subprocess.run(command(found["redis"]["healthcheck"]["test"])[1], shell=True, check=True)
        actors = [stack.enter_context(serving(actor)) for _ in range(found["actor"]["deploy"]["replicas"])]
        subprocess.run(learner, check=True, timeout=PATIENCE_S)
        assert [process.wait(PATIENCE_S) for process in actors] == [0, 0]
    assert summary_of("run")["status"] == "finished"
    assert summary_of("run")["metrics"]["num_updates_lifetime"] > 0
    assert max(row["env_runners/num_healthy"] for row in rows_of("run")) == 2


def test_terraform_validates(monkeypatch):
    isolate(monkeypatch)
    require_tools("terraform")
    require(plugins := os.environ.get("TERRAFORM_PLUGINS"), "needs Terraform's providers")
    shutil.copytree(LAUNCHERS / "terraform/eks", "eks")
    for words in (["fmt", "-check", "-diff"], ["init", "-backend=false", f"-plugin-dir={plugins}"], ["validate"]):
        subprocess.run(["terraform", *words], cwd="eks", check=True)
