"""What a sweep says of its trials' scores, and what it keeps to itself of their credentials."""

import json
from pathlib import Path

import pytest
from running import SMALL

from rlpipe import ConfigError
from rlpipe.api import sweep as sweeps
from rlpipe.store.lineage import Rounds
from rlpipe.sweeps import space
from rlpipe.sweeps.console import PopulationConsole
from rlpipe.sweeps.folder import SweepFolder
from rlpipe.sweeps.grammar import read
from rlpipe.sweeps.jobs import Jobs
from rlpipe.sweeps.ranking import outcome_of


def finished(overrides, scores, margin=1):
    """A sweep's folder. Each trial's last evaluation is the opposite of its score, and None has no score."""
    sweep = read(overrides)
    for setting in space.grid(sweep.axes):
        sweep.add(setting)
    for trial, mean in zip(sweep.trials, scores, strict=True):
        summary = {"status": "finished", "reason": "", "metrics": {sweep.logged_metric: -(mean or 5)}}
        if mean is not None:
            summary["score"] = {"mean": mean, "low": mean - margin, "high": mean + margin, "episodes": 100}
        Path("sweep", trial.name).mkdir(parents=True)
        Path("sweep", trial.name, "summary.json").write_text(json.dumps(summary))
    sweep.save(Path("sweep"))
    return sweep


@pytest.fixture
def printed(capsys):
    def lines(*arguments, **options):
        finished(*arguments, **options)
        sweeps.resume("sweep", [])
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line]

    return lines


@pytest.mark.parametrize(
    ("seeds", "scores", "first", "verdict"),
    [
        ("0", [10, 11], "1 0.2 11 [10, 12] - 1/1 0", "no clear winner: the first's 95% interval overlaps with rank 2."),
        ("0", [10, 20], "1 0.2 20 [19, 21] - 1/1 0", "its policy is clearly ahead, but another seed"),
        # Student's t for two degrees of freedom is 4.303, and the standard error is 5 / sqrt(3).
        ("0,1,2", [9, 10, 11, 15, 20, 25], "1 0.2 20 [7.579, 32.42] 5 3/3 0", "no clear winner"),
        # Seeds that agree keep the noise of their episodes: 1 / sqrt(2).
        ("0,1", [10, 10, 20, 20], "1 0.2 20 [19.29, 20.71] 0 2/2 0", "it is clearly ahead"),
    ],
)
def test_settings_rank_by_their_scores_and_only_a_clear_lead_is_called_one(printed, seeds, scores, first, verdict):
    lines = printed(["algorithm.lr=0.1,0.2", f"seed={seeds}"], scores)
    assert lines[2] == first and lines[-1].startswith(verdict)


def test_the_ranking_follows_the_evaluations_metric_and_mode(printed):
    cost = ["algorithm.lr=0.1,0.2", "evaluation.metric=info/cost", "evaluation.mode=min"]
    lines = printed(cost, [10, 20])
    assert lines[0].startswith("the info/cost of each best policy") and lines[0].endswith("lowest first")
    assert lines[2].startswith("1 0.1 10 ")
    assert read([*cost, "sweep=asha"]).logged_metric == "evaluation/info/cost"
    assert read([*cost, "sweep.metric=env_steps_per_s"]).config.mode == "max"


def test_a_trial_without_a_score_counts_with_its_last_evaluation_and_is_marked(printed):
    lines = printed(["algorithm.lr=0.1,0.2"], [-20, None])
    assert lines[2] == "1 0.2 -5 - - 1/1 0 1 by the last evaluation, for lack of a score"
    assert lines[-1].startswith("its lead may be chance")


def test_a_populations_winner_is_chosen_by_its_score(capsys):
    sweep = finished(["sweep=pbt", "algorithm.lr=0.1,0.2"], [10, 11])
    sweep.rounds = Rounds(interval_env_steps=1, until=2, perturbed=[])
    outcomes = {trial.name: outcome_of(Path("sweep"), trial, sweep) for trial in sweep.trials}
    PopulationConsole(sweep, "sweep", Path("sweep"), outcomes).conclude()
    out = capsys.readouterr().out
    assert "the winner: sweep/algorithm.lr=0.2" in out and "[10, 12]" in out and "no clear winner" in out


def test_written_credentials_reach_no_name_table_or_command(printed):
    fixed = ["+env.kwargs.login={user:me,password:hunter2c}", "+env.kwargs.db='pg://me:hunter2d@host'"]
    lines = printed([*fixed, "+env.kwargs.api_token=hunter2a,hunter2b"], [1, 9])
    names = sorted(path.name for path in Path("sweep").glob("*=*"))
    assert names == ["env.kwargs.api_token=redacted_1", "env.kwargs.api_token=redacted_2"]
    assert lines[2].startswith("1 <redacted 2> 9") and "user: me" in lines[-2] and "hunter2" not in "".join(lines)
    with pytest.raises(ConfigError, match=r"^at \+api_token=<redacted>: "):
        sweeps.start(["+api_token=hunter2a,hunter2b"])


def test_references_stay_references_in_the_record_the_names_and_wandbs_group(monkeypatch):
    for name in "AB":
        monkeypatch.setenv(name, f"hunter2{name}")
    url, axis = "+logger.entity=redis://:${oc.env:A}@host", "logger.project=${oc.env:A},${oc.env:B}"
    sweep = read([*SMALL, "cluster=inline", "logger=none", url, axis])
    (trial,) = sweep.add(sweep.points()[1])
    sweep.save(Path())
    saved = json.loads(Path("sweep.json").read_text())
    assert (saved["overrides"][-1], saved["trials"][0]["setting"]) == (url, {"logger.project": "${oc.env:B}"})
    config = Jobs(sweep).new(trial, SweepFolder("sweep")).config
    assert config.logger.group == f"sweep:{Path(config.run_dir).name}" == "sweep:logger.project=_oc.env_B_"


def test_the_sweeps_own_settings_and_its_folder_may_come_from_variables(monkeypatch):
    monkeypatch.setenv("N", "3")
    sweep = read(["sweep=random", "sweep.num_samples=${oc.decode:${oc.env:N}}", "run_dir=runs/${oc.env:N}"])
    assert (sweep.config.num_samples, Jobs(sweep).run_dir()) == (3, "runs/3")
