"""Each kind of login goes online with only what a launcher gives its head. Slurm's turn is in test_on_slurm.py."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from launching import assert_online, isolate, log_in, pod_variables, require_tools, text_below
from running import COMMAND, PATIENCE_S, SMALL
from wandb_server import KEY, LOGINS, wandb_server

from rlpipe.cli.commands.launch import main
from rlpipe.launch import lifecycle, with_wandb
from rlpipe.launch.plan import Plan
from rlpipe.launch.shell import Shell
from rlpipe.runtime.loggers.wandb_login import Login, find_login

COMPOSE_FILE = Path(__file__).parents[2] / "launchers/docker/compose.yaml"


@pytest.fixture
def server():
    with wandb_server() as server:
        yield server


@pytest.fixture
def head(tmp_path_factory, monkeypatch):
    """Its home folder."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return tmp_path_factory.mktemp("head")


def hand_over(launcher, head, monkeypatch, *overrides):
    """Take the launcher's steps that concern wandb, and return the head's variables."""
    if launcher == "docker":
        require_tools("docker-compose")
        config = ["docker-compose", f"--file={COMPOSE_FILE}", "config", "--format=json"]
        services = json.loads(subprocess.check_output([sys.executable, "-m", with_wandb.__name__, *config]))["services"]
        variables = services["learner"].pop("environment")
        assert KEY not in json.dumps(services)
        return {name: value for name, value in variables.items() if name.startswith("WANDB_") and value is not None}

    main(["--dry-run", "--out=out", f"cluster={launcher}", *overrides])
    steps = lifecycle.open_target(Plan.load(Path("out")), Path("out")).up()
    sent = [step for step in steps if "rsync-up" in step.words or step.words[-1] == "-"]
    secrets = {}

    def rsync(shell, words):
        assert KEY not in " ".join(words)
        shutil.copy(words[-2], head / words[-1].removeprefix("~/"))

    def apply(shell, words, stdin):
        assert KEY not in " ".join(words)
        secrets[json.loads(stdin)["metadata"]["name"]] = json.loads(stdin)["stringData"]

    monkeypatch.setattr(Shell, "run", rsync)
    monkeypatch.setattr(Shell, "ask", apply)
    for step in sent:
        step.action()
    assert KEY not in text_below("out")
    if launcher == "kubernetes":
        return pod_variables(yaml.safe_load(Path("out/rayjob.yaml").read_text()), secrets)
    submit = steps[-1].words
    return json.loads(submit[submit.index("--runtime-env-json") + 1])["env_vars"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOGINS)
@pytest.mark.parametrize("launcher", ["aws", "gcp", "kubernetes", "docker"])
def test_the_head_goes_online(launcher, kind, server, head, monkeypatch, capfd):
    isolate(monkeypatch)
    log_in(server, kind, monkeypatch)
    variables = hand_over(launcher, head, monkeypatch)
    env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    env |= server.proxy | variables | {"HOME": str(head)}
    run = [*COMMAND, "cluster=inline", *SMALL, "run_dir=run", "logger.videos=false"]
    subprocess.run(run, env=env, check=True, timeout=PATIENCE_S)
    assert_online(server, kind, "run")
    assert KEY not in "".join(capfd.readouterr())


@pytest.mark.parametrize("launcher", ["aws", "kubernetes"])
@pytest.mark.parametrize("inside", [None, "http://127.0.0.1:9"])
def test_a_key_travels_with_its_server(launcher, inside, server, head, monkeypatch, capsys):
    log_in(server, "self-hosted", monkeypatch)
    variables = hand_over(launcher, head, monkeypatch, *[f"+launch.env.WANDB_BASE_URL={inside}"] * bool(inside))
    printed = "".join(capsys.readouterr())
    assert f"wandb: {inside or server.url}" in printed
    assert KEY not in printed
    for name, value in (variables | {"HOME": str(head)}).items():
        monkeypatch.setenv(name, value)
    assert find_login() == Login(KEY, inside or server.url)


def test_a_launch_says_when_it_has_no_key_to_send(head, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_IDENTITY_TOKEN_FILE", "token")  # a login that cannot travel
    hand_over("aws", head, monkeypatch)
    assert "wandb: offline unless" in capsys.readouterr().out
    assert not list(head.iterdir())


def test_an_offline_launch_keeps_the_key_at_home(server, head, monkeypatch):
    log_in(server, "fresh", monkeypatch)
    assert "WANDB_API_KEY" not in hand_over("kubernetes", head, monkeypatch, "logger.mode=offline")


@pytest.mark.parametrize(
    ("key", "command", "cure"), [(KEY, [], "Add one"), (KEY, ["absent"], "PATH"), ("", ["true"], "login")]
)
def test_a_command_that_cannot_get_the_login_is_not_run(key, command, cure, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", key)
    with pytest.raises(SystemExit, match="2"):
        with_wandb.main(command)
    assert cure in capsys.readouterr().err
