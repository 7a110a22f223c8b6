"""`${oc.env:NAME}` stays a reference in all that a launch writes and prints, and its value reaches the job."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from launching import AWKWARD, text_below

from rlpipe.cli.commands.launch import main
from rlpipe.launch import lifecycle
from rlpipe.launch.plan import Plan
from rlpipe.launch.shell import Shell
from rlpipe.spec.errors import ConfigError

MARK = "s3cr3t-value"
VALUE = f"{MARK} {AWKWARD}"
REFERRING = ["env=gym", "env._target_=needs_token.make", "+env.kwargs.token=${oc.env:TOKEN}"]
REFERRING += ["+launch.env.HEADER='Bearer ${env.kwargs.token}'"]
SETUP = """launch.setup=['echo ${oc.env:FOR_SETUP} > set-up']"""
SENT = {"TOKEN": VALUE, "HEADER": f"Bearer {VALUE}"}


@pytest.fixture(autouse=True)
def _variables(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("TOKEN", VALUE)
    monkeypatch.setenv("FOR_SETUP", MARK)
    Path("needs_token.py").write_text("import gymnasium\nmake = lambda token, **_: gymnasium.make('CartPole-v1')\n")


@pytest.fixture
def planned(capsys):
    def plan(*overrides):
        main(["--dry-run", "--out=out", *REFERRING, *overrides])
        return lifecycle.open_target(Plan.load(Path("out")), Path("out"))

    yield plan
    assert MARK not in text_below("out") + "".join(capsys.readouterr())


def test_kubernetes_gets_the_values_as_a_secret(planned, monkeypatch):
    target, applied = planned("cluster=kubernetes", "+env.kwargs.data=${oc.env:HOME}/data"), []
    monkeypatch.setattr(Shell, "ask", lambda shell, words, stdin: applied.append(json.loads(stdin)))
    for step in target.up():
        if step.words[-1] == "-":
            step.action()
    (secret,) = applied
    assert secret["stringData"] == SENT  # the pods keep their own HOME
    cluster = yaml.safe_load(Path("out/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert group["template"]["spec"]["containers"][0]["envFrom"] == [
            {"secretRef": {"name": secret["metadata"]["name"]}}
        ]


def test_slurm_gets_them_through_sbatchs_own_variables(planned, monkeypatch):
    (sbatch := Path.home() / "sbatch").write_text(
        # It runs the script's part between the working directory and Ray's start, with only what the launcher adds.
        "#!/bin/bash\nunset TOKEN FOR_SETUP\n"
        """source <(sed -n '/^cd /,/^# The token/p' "$2")\n"""
        'printf %s "$TOKEN" >TOKEN; printf %s "$HEADER" >HEADER; echo 1\n'
    )
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.home()}:{os.environ['PATH']}")
    (step,) = planned("cluster=slurm", SETUP).up()
    step.action()
    assert {name: Path(name).read_text() for name in SENT} == SENT
    assert Path("set-up").read_text() == f"{MARK}\n"


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_a_clouds_setup_gets_them_in_a_file_that_only_the_machines_keep(cloud, planned, monkeypatch):
    target = planned(f"cluster={cloud}", SETUP, "launch.pip=['git+https://${oc.env:FOR_SETUP}@git.example/sim']")
    (uv := Path.home() / "rlpipe/uv/bin/uv").parent.mkdir(parents=True)
    uv.write_text('#!/bin/sh\necho "$@" >uv-arguments\n')
    uv.chmod(0o755)
    mounted = []

    def ray_up(shell, words):
        config = yaml.safe_load(Path(words[2]).read_text())
        assert MARK not in json.dumps(config)
        mounted.append(config["file_mounts"]["~/rlpipe/orders"])
        (Path.home() / "rlpipe/orders").symlink_to(mounted[0])
        for command in config["worker_setup_commands"]:
            subprocess.run(["/bin/bash", "-c", command], check=True, env={"HOME": str(Path.home())})

    Path("out/ssh-key.pub").write_text("ssh-ed25519 AAAA ubuntu")
    monkeypatch.setattr(Shell, "run", ray_up)
    next(step for step in target.up() if step.words[1] == "up").action()
    assert Path("set-up").read_text() == f"{MARK}\n"
    assert Path("uv-arguments").read_text().split()[-1] == f"git+https://{MARK}@git.example/sim"
    assert not Path(mounted[0]).exists()
    assert target.private_values() == SENT


@pytest.mark.parametrize("name", ["TOKEN", "FOR_SETUP"])
def test_an_unset_one_is_named_before_anything_starts(name, planned, monkeypatch):
    planned("cluster=slurm", SETUP)
    monkeypatch.delenv(name)
    for arguments in (["up", "out"], ["cluster=slurm", *REFERRING, SETUP]):
        with pytest.raises(ConfigError, match=f"variable {name}, which is not set"):
            main([*arguments, "--yes"])
    assert not lifecycle.was_started(Path("out"))
    Path("out/started").touch()
    monkeypatch.setattr(Shell, "ask", lambda shell, words: "")
    main(["down", "out"])  # which needs none


def test_a_password_may_be_a_reference_and_a_literal_credential_is_not_printed(planned, capsys):
    redis = ["cluster=slurm", "transport=redis"]
    planned(*redis, "transport.url=redis://:${oc.env:FOR_SETUP}@redis.example:6379", "+env.kwargs.api_key=literal")
    printed = capsys.readouterr().out
    assert "api_key=<redacted>" in printed
    assert "token=${oc.env:TOKEN}" in printed
    assert MARK not in printed
    with pytest.raises(ConfigError, match=re.escape("Give the password as ${oc.env:NAME}")):
        planned(*redis, "transport.url=redis://:literal@redis.example:6379")
