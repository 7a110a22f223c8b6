"""Credentials stay out of what a run saves and shares."""

import json
import sys
from pathlib import Path

import pytest
import yaml
from running import COMMAND, PATIENCE_S, SMALL, started, summary_of, train, wandb_records

import rlpipe
from rlpipe.cli.commands import eval as eval_command
from rlpipe.cli.commands import export as export_command
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.runtime.redis import wire
from rlpipe.runtime.redis.imports import for_actor
from rlpipe.spec.secrets import redacted
from rlpipe.spec.variables import resolved
from rlpipe.store.checkpoints import load_checkpoint

TOKEN = "tok-93f1c7-s3cr3t"
REFERENCE = "${oc.env:TOKEN}"
GUARDED = f"""
import gymnasium
def make(api_token, url="", fails_at=0, render_mode=None):
    if api_token != {TOKEN[::-1]!r}[::-1]:
        raise PermissionError(f"refused {{api_token!r}}")
    env, steps = gymnasium.make("CartPole-v1", render_mode=render_mode), iter(range(1, 10**9))
    def reward(value):
        if next(steps) == fails_at:
            raise PermissionError(f"{{api_token}} has expired")
        return value
    return gymnasium.wrappers.TransformReward(env, reward)
"""
ENV = ["env=gym", "env._target_=guarded.make", "stop.env_steps=300", "run_dir=run"]
BY_REFERENCE = [*ENV, f"+env.kwargs.api_token={REFERENCE}", "+env.kwargs.url='https://host/${env.kwargs.api_token}/v1'"]


@pytest.fixture(autouse=True)
def _guarded_env(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TOKEN", TOKEN)
    Path("guarded.py").write_text(GUARDED)
    yield
    sys.modules.pop("guarded", None)


def holders(*places, text=TOKEN):
    """The files that hold the text, in their name or their bytes."""
    paths = [path for place in places for path in [Path(place), *Path(place).rglob("*")] if path.is_file()]
    assert paths
    return [str(path) for path in paths if text in str(path) or text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("written", "saved", "value"),
    [
        (REFERENCE, REFERENCE, TOKEN),
        ("'Bearer ${oc.env:TOKEN}, ${seed}'", "Bearer ${oc.env:TOKEN}, 0", f"Bearer {TOKEN}, 0"),
        ("${.first}", REFERENCE, TOKEN),
        ("[a,${env.kwargs.first}]", ["a", REFERENCE], ["a", TOKEN]),
        ("${oc.select:env.kwargs.first}", REFERENCE, TOKEN),
        ("${oc.env:TOKEN,none}", "${oc.env:TOKEN,none}", TOKEN),
        ("${oc.env:UNSET,null}", "${oc.env:UNSET,null}", None),
        ("${oc.env:UNSET,${seed}}", "${oc.env:UNSET,0}", "0"),
        ("'${oc.env:UNSET,${oc.env:TOKEN}}'", "${oc.env:UNSET,${oc.env:TOKEN}}", TOKEN),
        ("\"${oc.env:UNSET,'a, ${oc.env:TOKEN,b}'}\"", "${oc.env:UNSET,'a, ${oc.env:TOKEN,b}'}", f"a, {TOKEN}"),
        ("'${oc.decode:${oc.env:SIZES}}'", "${oc.decode:${oc.env:SIZES}}", [3, 4]),
        ("'x${oc.decode:${oc.env:TOKEN}}'", f"x{REFERENCE}", f"x{TOKEN}"),
        ("'${rlpipe.if_equal:${oc.env:TOKEN}," + TOKEN + ",5}'", 5, 5),
    ],
)
def test_a_value_from_a_variable_is_composed_as_its_reference(written, saved, value, monkeypatch):
    monkeypatch.setenv("SIZES", "[3, 4]")
    values, _ = compose([f"+env.kwargs.first={REFERENCE}", f"+env.kwargs.x={written}"])
    assert (values["env"]["kwargs"]["x"], resolved(values)["env"]["kwargs"]["x"]) == (saved, value)


def test_no_file_of_a_run_holds_a_variables_value(monkeypatch, capsys):
    train(*BY_REFERENCE, "logger=wandb", "logger.mode=offline")
    rlpipe.resume("run", ["stop.env_steps=600", f"+env.kwargs.url=other/{REFERENCE}", "logger=none"])
    eval_command.main(["run", "--episodes", "1"])
    export_command.main(["run", "--format", "rllib", "--out", "module"])
    assert holders("run", "module") == [] and TOKEN not in str(capsys.readouterr())
    assert {"run/config.yaml", "run/checkpoints/best.safetensors"} < set(holders("run", text=REFERENCE))
    assert REFERENCE in str(list(wandb_records("run")))

    monkeypatch.delenv("TOKEN")
    for opener in (lambda: rlpipe.resume("run"), lambda: eval_command.main(["run"]), lambda: train(*BY_REFERENCE)):
        with pytest.raises(rlpipe.ConfigError, match="api_token needs the environment variable TOKEN"):
            opener()
    assert rlpipe.load_policy("run").act([0.0] * 4) in (0, 1)
    export_command.main(["run", "--format", "rllib", "--out", "module"])
    eval_command.main(["run", "--episodes", "1", f"env.kwargs.api_token={TOKEN}", "env.kwargs.url=x"])


def test_numbers_names_and_python_overrides_are_saved_as_references_too(monkeypatch):
    for name, value in {"SEED": "7", "STEPS": "3e2", "GAME": "CartPole-v1", "EPISODES": "2"}.items():
        monkeypatch.setenv(name, value)
    named = {"seed": "SEED", "stop.env_steps": "STEPS", "env.id": "GAME", "evaluation.episodes": "EPISODES"}
    overrides = {key: f"${{oc.env:{name}}}" for key, name in named.items()}
    overrides["stop.env_steps"] = "${oc.decode:${oc.env:STEPS}}"
    run_dir = rlpipe.train({"cluster": "inline", "logger": "none", "env": "gym"} | overrides, quiet=True).run_dir
    assert run_dir.name.endswith("apex_dqn-GAME") and summary_of(run_dir)["reason"] == "stop.env_steps"
    for saved in (yaml.safe_load((run_dir / "config.yaml").read_text()), load_checkpoint(run_dir).config):
        assert (saved["seed"], saved["env"]["id"]) == ("${oc.env:SEED}", "${oc.env:GAME}")
    monkeypatch.setenv("STEPS", "900")
    assert rlpipe.resume(run_dir, quiet=True).metrics["num_env_steps_sampled_lifetime"] >= 900
    assert not list(run_dir.glob("checkpoints/snapshot-*"))  # the best policy's task is still the same


def test_an_error_that_quotes_the_value_shows_the_reference(monkeypatch):
    monkeypatch.setenv("TOKEN", "a-wrong-token")
    with pytest.raises(rlpipe.RunError, match=r"refused '\$\{oc.env:TOKEN\}'"):
        train(*BY_REFERENCE)


def test_redis_gets_the_reference_and_an_actor_reads_its_own_variable(monkeypatch):
    job = prepare(*compose([*BY_REFERENCE, "cluster=inline", f"logger.name={REFERENCE}"]), print)
    assert TOKEN.encode() not in wire.announce(job)
    monkeypatch.setenv("TOKEN", "the-actors")
    fetched = wire.read_announcement(wire.announce(job), lambda config: for_actor(config, "rlpipe"))
    assert fetched.config.env.kwargs["api_token"] == "the-actors"


def test_a_written_credential_reaches_neither_wandb_nor_an_export(monkeypatch, capsys):
    overrides = [*ENV, f"+env.kwargs.api_token={TOKEN}", f"+env.kwargs.url=https://me:{TOKEN}@host", "logger=wandb"]
    monkeypatch.setattr(sys, "argv", ["rlpipe", *overrides])
    train(*overrides, "logger.mode=offline")
    export_command.main(["run", "--format", "rllib", "--out", "module"])
    assert holders("run/wandb", "run/wandb.json", "run/tensorboard", "module") == []
    assert holders("run/config.yaml", "run/checkpoints/best.safetensors") and holders("run/wandb", text="<redacted>")

    (artifact,) = Path("run/wandb").glob("offline-run-*/best.safetensors")
    Path("downloaded/checkpoints").mkdir(parents=True)
    artifact.rename("downloaded/checkpoints/best.safetensors")
    assert rlpipe.load_policy("downloaded").act([0.0] * 4) == rlpipe.load_policy("run").act([0.0] * 4)
    eval_command.main(["downloaded", "--episodes", "1", f"env.kwargs.api_token={TOKEN}"])
    (warning,) = capsys.readouterr().err.splitlines()
    assert "env.kwargs.url was removed from this shared copy" in warning


def test_redaction_hides_written_credentials_and_keeps_references_and_other_settings():
    kept = {"max_tokens": "many", "sort_key": "name", "use_auth": True, "token": REFERENCE, "api_key": None}
    kept |= {"url": "redis://${oc.env:LOGIN}@host", "link": "https://me:${oc.env:TOKEN}@host?key=${oc.env:TOKEN}"}
    written = {
        "env.kwargs.dbPassword": ("hunter2-long", "<redacted>"),
        "copied": ("db/hunter2-long/x", "db/<redacted>/x"),
        "auth": (["me", "pw"], ["<redacted>"] * 2),
        "X-Api-Key": ("${oc.env:KEY,fallback}", "${oc.env:KEY}"),
        "secret": ("abc:${oc.env:KEY}", "<redacted>${oc.env:KEY}"),
        "address": (
            "https://me:pw@${oc.env:HOST}?sig=a&n=1",
            "https://me:<redacted>@${oc.env:HOST}?sig=<redacted>&n=1",
        ),
    }
    before, after = ({key: pair[side] for key, pair in written.items()} for side in (0, 1))
    assert redacted(kept | before) == kept | after


@pytest.mark.slow
def test_workers_on_ray_get_the_value_and_no_export_report_or_sweep_does():
    def command(*arguments):
        with started(*arguments, command=COMMAND) as (process, _):
            printed = "".join(process.communicate(timeout=PATIENCE_S))
        assert process.returncode == 0 and TOKEN not in printed, printed

    command("-m", *SMALL, *BY_REFERENCE, "logger.mode=offline", "algorithm.n_step=1,2", "sweep.max_concurrent=1")
    trial = "run/" + json.loads(Path("run/sweep.json").read_text())["trials"][0]["name"]
    command("export", trial, "--format", "onnx", "--out", "out/policy.onnx")
    command("export", trial, "--format", "minari", "--out", "out/episodes")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TOKEN")
        command("report", "run", "--out", "out/report.html")
    assert holders(".") == []


def test_an_error_that_quotes_a_credential_leaves_it_in_no_file_and_no_warning(capsys):
    with pytest.raises(rlpipe.RunError, match="has expired") as failure:
        train(*BY_REFERENCE, "+env.kwargs.fails_at=3", "+env.max_restarts=8")
    assert holders("run") == [] and TOKEN not in str(failure.value) + capsys.readouterr().err
