"""When a cluster is taken down. The cluster here is a script of states; the slow tests use real ones."""

import json
import os
import shutil
from pathlib import Path

import pytest

from rlpipe.cli.commands.launch import main
from rlpipe.config.compose import compose
from rlpipe.launch import lifecycle
from rlpipe.launch.plan import Plan
from rlpipe.launch.shell import Shell, Step
from rlpipe.launch.target import State, Target
from rlpipe.spec.errors import ConfigError, RunError

RUNNING, FINISHED, LOST = State("running"), State("finished"), State("lost")


class Scripted(Target):
    render = check = None

    def __init__(self, *states, up=("true",), down=("true",), folder="."):
        settings = {"target": "existing", "max_restarts": 2}
        super().__init__(
            Plan(name="a", settings=settings, groups=[], run_dir="run", arguments=[], work_dir="."), Path(folder)
        )
        self.states, self.events, self._up, self._down = list(states), [], up, down

    def exists(self):
        return True

    def up(self):
        return [Step(["up"], lambda: self.events.append("up")), Step(self._up)]

    def down(self):
        return [Step(self._down), Step(["down"], lambda: self.events.append("down"))]

    def state(self):
        state = self.states.pop(0) if self.states else State("absent")
        return state() if callable(state) else state

    def log(self):
        return ""

    def new_output(self, ended):
        return "last\n" if ended else "é\n"

    def stop(self):
        self.events.append("stop")


def interrupt():
    raise KeyboardInterrupt


def taken_down_from_elsewhere():
    lifecycle.end(Scripted())
    return LOST


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(lifecycle, "_POLL_S", 0)
    monkeypatch.setattr(lifecycle, "_SILENCE_S", -1)


@pytest.mark.parametrize(
    ("states", "options", "error", "events"),
    [
        ([RUNNING, FINISHED], {}, None, "up down"),
        ([FINISHED], {"keep": True}, None, "up"),
        ([], {"detach": True}, None, "up"),
        ([State("failed", "", 1)], {}, RunError, "up down"),
        ([State("failed", "", 2)], {}, ConfigError, "up down"),
        ([LOST, LOST, FINISHED], {}, None, "up down up down up down"),
        ([RUNNING, State("unknown"), FINISHED], {}, RunError, "up"),  # it may be this machine that is offline
        ([LOST, LOST, LOST, FINISHED], {}, RunError, "up down up down up down"),
        ([taken_down_from_elsewhere, FINISHED], {}, RunError, "up down"),
        ([interrupt, RUNNING], {}, KeyboardInterrupt, "up stop down"),
    ],
)
def test_endings(states, options, error, events):
    target, raised = Scripted(*states), None
    try:
        lifecycle.run(target, **{"keep": False, "detach": False} | options)
    except (ConfigError, RunError, KeyboardInterrupt) as caught:
        raised = type(caught)
    assert (raised, " ".join(target.events)) == (error, events)


def test_the_output_outlives_the_cluster():
    target = Scripted(RUNNING, RUNNING, FINISHED)
    lifecycle.run(target, keep=False, detach=False)
    assert lifecycle.log_of(target) == "é\né\nlast\n"


def test_a_failed_start_is_taken_down_even_when_detached():
    target = Scripted(up=["sh", "-c", "echo Error: no quota; echo bye; exit 1"])
    with pytest.raises(RunError, match="failed: Error: no quota"):
        lifecycle.run(target, keep=False, detach=True)
    assert target.events == ["up", "down"]


def test_a_failed_teardown_says_how_to_stop_paying():
    with pytest.raises(RunError, match="may still be running. Try again: rlpipe launch down"):
        lifecycle.run(Scripted(FINISHED, down=["false"]), keep=False, detach=False)


@pytest.mark.parametrize("states", [[FINISHED], [LOST], [interrupt, RUNNING]])
def test_only_force_takes_down_a_cluster_whose_results_are_not_stored(states):
    def refuse():
        raise RunError("not stored.")

    target = Scripted(*states)
    target.await_results = refuse
    with pytest.raises(RunError, match="not stored.\n.*--force"):
        lifecycle.run(target, keep=False, detach=False)
    with pytest.raises(RunError, match="not stored"):
        lifecycle.end(target)
    assert "down" not in target.events
    lifecycle.end(target, force=True)
    assert target.events[-1] == "down"


def test_a_second_interrupt_does_not_wait_for_the_results():
    target = Scripted(interrupt, RUNNING, interrupt)
    target.await_results = lambda: target.events.append("wait")
    with pytest.raises(KeyboardInterrupt):
        lifecycle.run(target, keep=False, detach=False)
    assert target.events == ["up", "stop", "down"]


def test_a_cluster_comes_down_although_its_folder_was_deleted():
    Path("out").mkdir()
    target = Scripted(lambda: shutil.rmtree("out") or RUNNING, FINISHED, folder="out")
    lifecycle.run(target, keep=False, detach=False)
    assert target.events == ["up", "down"]


def saved(settings):
    plan = Plan(name="trial-1", settings=settings, groups=[], run_dir="run", arguments=[], work_dir=".")
    plan.save(Path())
    return lifecycle.open_target(plan, Path())


def test_a_job_that_cannot_be_reached_does_not_count_as_down(monkeypatch):
    target = saved({"target": "existing"})
    Path("job-id").write_text("trial-1")
    monkeypatch.setattr(target, "state", lambda: State("unknown", "refused the token."))
    with pytest.raises(RunError, match="refused the token.\nThe cluster may still be running"):
        lifecycle.end(target)


def test_a_cluster_in_another_aws_account_does_not_count_as_down(monkeypatch):
    target = saved(compose(["cluster=aws"])[0]["launch"])
    Path("aws-account").write_text("111")
    monkeypatch.setattr(target, "_stack", lambda: None)
    monkeypatch.setattr(target, "_account", lambda: "222")
    with pytest.raises(RunError, match="launched in AWS account 111"):
        lifecycle.end(target)
    monkeypatch.setattr(target, "_account", lambda: "111")
    lifecycle.end(target)


@pytest.mark.parametrize(("reason", "submissions"), [("JobStatusCheckTimeoutExceeded", 4), ("AppFailed", 1)])
def test_a_rayjob_is_submitted_again_only_where_kuberay_would_not_retry_it(reason, submissions, monkeypatch):
    target, taken = saved(compose(["cluster=kubernetes"])[0]["launch"]), []
    rayjob = json.dumps({"status": {"jobDeploymentStatus": "Failed", "jobStatus": "RUNNING", "reason": reason}})
    monkeypatch.setattr(Shell, "ask", lambda self, words: rayjob)
    monkeypatch.setattr(Shell, "run", lambda self, words: taken.append(words))
    with pytest.raises(RunError, match="To continue it"):
        lifecycle.run(target, keep=False, detach=False)
    order = [words[2] for words in taken if words[2] == "delete" or words[-1].endswith("rayjob.yaml")]
    assert order == ["delete", "apply"] * submissions + ["delete"]


def test_a_sites_variables_do_not_outrank_the_launch(monkeypatch):
    for name in ("SBATCH_PARTITION", "SBATCH_ACCOUNT", "SBATCH_JOB_NAME", "SBATCH_EXPORT", "SQUEUE_STATES"):
        monkeypatch.setenv(name, "the-sites")
    target = saved(compose(["cluster=slurm", "launch.partition=gpu"])[0]["launch"])
    assert [name for name, value in target.shell.env.items() if value == "the-sites"] == ["SBATCH_ACCOUNT"]


def test_the_tunnel_goes_past_a_proxy(monkeypatch):
    from requests.utils import get_environ_proxies

    monkeypatch.setattr(os, "environ", {"http_proxy": "http://127.0.0.1:9", "NO_PROXY": "inside.example"})
    monkeypatch.setattr(os, "environ", saved(compose(["cluster=aws"])[0]["launch"]).env)
    proxied = [bool(get_environ_proxies(f"http://{host}:1")) for host in ("127.0.0.1", "inside.example", "example")]
    assert proxied == [False, False, True]


def test_a_dry_run_that_is_started_remembers_kubectls_context(monkeypatch):
    saved(compose(["cluster=kubernetes"])[0]["launch"])
    answers = {"current-context": "ours\n", "api-resources": "rayjobs.ray.io\n"}
    monkeypatch.setattr(shutil, "which", lambda tool: tool)
    monkeypatch.setattr(Shell, "ask", lambda self, words: "".join(answers.get(word, "") for word in words))
    monkeypatch.setattr(lifecycle, "run", lambda *arguments: None)
    main(["up", ".", "--yes"])
    assert Plan.load(Path()).settings["context"] == "ours"
