"""`rlpipe dashboard`."""

import json
import os
import re
import subprocess
import sys

import pytest
from running import COMMAND, PATIENCE_S, train
from wandb_server import wandb_server

import rlpipe
from rlpipe.cli.commands.dashboard import main

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:wandb_workspaces")


def panels_of(spec):
    return [panel for section in spec["section"]["panelBankConfig"]["sections"] for panel in section["panels"]]


def test_a_dry_run_prints_panels_whose_metrics_a_run_logs(capsys):
    main(["--dry-run", "--project", "mine"])
    view = json.loads(capsys.readouterr().out)
    assert view["project"] == "mine"
    assert view["spec"]["section"]["runSets"][0]["grouping"] == [{"section": "run", "name": "group"}]
    panels = panels_of(view["spec"])
    lines = [panel["config"] for panel in panels if "metrics" in panel["config"]]
    drawn = {name for line in lines for name in line["metrics"]}
    short = "stop.env_steps=600"
    logged = {*train(short).metrics, *train(short, "algorithm=agent57", "replay.samples_per_insert=0.5").metrics}
    logged |= {*train(short, "env=pettingzoo", "env.id=classic/tictactoe_v3", "evaluation.every_env_steps=250").metrics}
    assert drawn - logged == {"env_runners/success_rate", "evaluation/success_rate"}
    several = train("env=pettingzoo", "env._target_=tiny_games.Crew", short).metrics
    patterns = [line["metricRegex"] for line in lines if line.get("useMetricRegex")]
    assert [sum(bool(re.search(pattern, name)) for name in several) for pattern in patterns] == [2, 2, 2]
    assert "evaluation/video" in json.dumps(panels) and "return_by_epsilon_table" in json.dumps(panels)


def test_evaluations_are_drawn_at_their_own_steps_for_the_entity_that_runs_log_to(capsys, monkeypatch):
    monkeypatch.setenv("WANDB_ENTITY", "lab")
    main(["--dry-run"])
    view = json.loads(capsys.readouterr().out)
    assert view["entity"] == "lab"
    lines = [panel["config"] for panel in panels_of(view["spec"]) if "metrics" in panel["config"]]
    assert len(lines) + 2 == 33
    assert {
        (name.startswith("evaluation/"), line["xAxis"], line["xAxisTitle"])
        for line in lines
        for name in line["metrics"]
    } == {
        (True, "evaluation/env_steps", "env steps"),
        (True, "time_total_s", "seconds of training"),
        (False, "num_env_steps_sampled_lifetime", "env steps"),
        (False, "time_total_s", "seconds of training"),
    }


def test_a_missing_key_or_extra_is_named(monkeypatch):
    with pytest.raises(rlpipe.ConfigError, match="API key.\nRun wandb login"):
        main([])
    monkeypatch.setitem(sys.modules, "rlpipe.report.dashboard", None)
    with pytest.raises(rlpipe.ConfigError, match="`dashboard` extra"):
        main(["--dry-run"])


@pytest.mark.slow
def test_the_workspace_is_saved_for_the_keys_entity_and_a_dead_server_is_named():
    def run():
        environment = os.environ | server.environment
        return subprocess.run(
            [*COMMAND, "dashboard"], capture_output=True, text=True, env=environment, timeout=PATIENCE_S
        )

    with wandb_server() as server:
        saved = run()
        server.down = True
        failed = run()
    assert saved.returncode == 0, saved.stderr
    assert "/team/rlpipe?nw=" in saved.stdout
    (view,) = server.views
    assert (view["entityName"], len(panels_of(json.loads(view["spec"])))) == ("team", 33)
    assert failed.returncode == 1
    assert "did not save the workspace" in failed.stderr and "Traceback" not in failed.stderr
