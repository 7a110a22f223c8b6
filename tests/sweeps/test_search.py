"""Choosing settings, stopping trials and ranking them, on scores given by hand."""

import json
import math
import statistics
from pathlib import Path

import pytest

from rlpipe.runtime.trial import Report
from rlpipe.sweeps import space
from rlpipe.sweeps.config import SweepConfig
from rlpipe.sweeps.console import SweepConsole
from rlpipe.sweeps.ranking import STOPPED_EARLY, Outcome, outcome_of, rank
from rlpipe.sweeps.record import Sweep
from rlpipe.sweeps.search import Tried, next_setting
from rlpipe.sweeps.space import Choices, Interval
from rlpipe.sweeps.stopping import EarlyStopping

LR = Interval(key="lr", low=1e-6, high=1, log=True, integer=False)
LETTERS = Choices(key="x", values=list("abcd"), ordered=False)


def config_with(**changes):
    usual = {"search": "grid", "metric": "evaluation/episode_return_mean", "mode": "max", "num_samples": 24}
    usual |= {"max_concurrent": "auto", "seed": 0, "early_stopping": False}
    return SweepConfig(**usual | {"grace_env_steps": "auto", "reduction_factor": 2} | changes)


def sweep_over(*axes, seeds=(), **changes):
    places = {"work_dir": ".", "config_dir": None, "config_name": None}
    return Sweep(config=config_with(**changes), overrides=[], axes=axes, seeds=seeds, **places)


def search(sweep, score=lambda setting: 0.0):
    tried = []
    while (setting := next_setting(sweep, tried)) is not None:
        tried.append(Tried(setting, score(setting)))
    return [one.setting for one in tried]


def exponent(setting):
    return math.log10(float(setting["lr"]))


@pytest.mark.parametrize("kind", ["grid", "random", "optuna"])
def test_a_small_space_is_tried_once_in_full(kind):
    sizes = Interval(key="n", low=1, high=2, log=False, integer=True)
    tried = search(sweep_over(LETTERS, sizes, search=kind))
    assert sorted(one["x"] + one["n"] for one in tried) == ["a1", "a2", "b1", "b2", "c1", "c2", "d1", "d2"]


def test_random_search_is_uniform_in_the_logarithm_and_repeats_with_its_seed():
    first, again, other = (search(sweep_over(LR, search="random", num_samples=60, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other
    assert len(first) == 60 and all(-6 <= exponent(one) <= 0 for one in first)
    assert 20 <= sum(exponent(one) < -3 for one in first) <= 40


@pytest.mark.parametrize(("mode", "peak"), [("max", -5), ("max", -1), ("min", -5)])
def test_tpe_moves_to_where_the_results_so_far_are_best(mode, peak):
    sign = -1 if mode == "max" else 1
    tried = search(sweep_over(LR, search="optuna", mode=mode), lambda one: sign * abs(exponent(one) - peak))
    assert statistics.median(abs(exponent(one) - peak) for one in tried[12:]) < 0.8  # chance gives 2


def test_tpe_counts_a_failure_as_the_worst_score_and_asks_while_others_run():
    sweep = sweep_over(LR, search="optuna")
    tried = search(sweep, lambda one: None if exponent(one) > -2 else -abs(exponent(one) + 4))
    assert any(exponent(one) > -2 for one in tried[:12])
    assert tried == search(sweep, lambda one: -99 if exponent(one) > -2 else -abs(exponent(one) + 4))
    running = [Tried(one, None if i > 6 else 1.0, running=i > 6) for i, one in enumerate(tried[:9])]
    assert next_setting(sweep, running) not in [None, *tried[:9]]


def test_sampled_values_are_short_yet_keep_a_narrow_interval_apart():
    assert LR.text(0.000123456789) == "0.0001235"
    assert Interval(key="gamma", low=0.99, high=0.999, log=False, integer=False).text(0.99123456) == "0.991235"


def test_names_are_safe_short_and_distinct():
    sweep = sweep_over()
    for value in ("'../a b'", "'..:a/b'", "'..:A/B'", "é" * 200, "é" * 201, "redis://me:hunter2@host"):
        sweep.add({"+env.kwargs.x": value})
    names = [trial.name for trial in sweep.trials]
    assert names[:3] == ["env.kwargs.x=.._a_b", "env.kwargs.x=.._a_b-1", "env.kwargs.x=.._A_B-2"]
    assert len(set(names)) == 6 and max(len(name.encode()) for name in names) <= 120
    sweep.save(Path())
    assert "hunter2" not in Path("sweep.json").read_text() + names[5]


@pytest.mark.parametrize(
    ("url", "saved"),
    [
        ("redis://:a/b@c@host:1/2", "redis://host:1/2"),
        ("rediss://me:secret@host", "rediss://me:@host"),
        ("redis://secret@host", "redis://host"),
        ("unix:///socket?password=secret&db=1", "unix:///socket?password=&db=1"),
        ("s3://bucket/me@work", "s3://bucket/me@work"),
    ],
)
def test_passwords_are_left_out(url, saved):
    assert space.without_passwords(f"x={url} y=@") == f"x={saved} y=@"


def ranked(scores, **changes):
    sweep, outcomes = sweep_over(seeds=["0", "1"], **changes), {}
    for letter, pair in scores.items():
        for trial, score in zip(sweep.add({"x": letter}), pair, strict=True):
            outcomes[trial.name] = score if isinstance(score, Outcome) else Outcome("finished", "", score, 100)
    return "".join(one.setting["x"] for one in rank(sweep, outcomes))


def test_the_mean_over_seeds_wins_and_not_the_best_run():
    scores = {"a": (100, -100), "b": (30, 40), "c": (Outcome("failed", score=900), 500), "d": (None, None)}
    assert ranked(scores) == "bacd"
    assert ranked(scores, mode="min") == "abcd"


def test_a_tie_goes_to_the_setting_that_needed_fewer_steps_unless_it_was_stopped():
    quick, stopped = Outcome("finished", "stop.eval_return", 5, 50), Outcome("finished", STOPPED_EARLY, 5, 10)
    assert ranked({"a": (stopped, stopped), "b": (5, 5), "c": (quick, quick)}) == "cba"


def test_a_metric_that_the_last_row_lacks_counts_with_its_last_value():
    (trial,) = sweep_over().add({})
    rows = [{"num_env_steps_sampled_lifetime": i, "learners/loss": loss} for i, loss in enumerate([3, 0, None])]
    Path("trial").mkdir()
    Path("trial/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("trial/summary.json").write_text(json.dumps({"status": "finished", "reason": "", "metrics": rows[-1]}))
    assert outcome_of(Path(), trial, sweep_over(metric="learners/loss")) == Outcome("finished", "", 0, 2, last=0)


def test_each_note_of_a_trial_is_shown_once_wherever_it_joins_the_list(capsys):
    console = SweepConsole(sweep_over(), "sweep", Path("sweep"), {})
    console.started("trial", resumed=False)
    for notes in [("wandb: its address",), ("warning: a runner died", "wandb: its address")]:
        console.progress("trial", Report({}, False, True, notes))
    shown = [line.partition("trial: ")[2] for line in capsys.readouterr().out.splitlines()]
    assert shown == ["started", "wandb: its address", "warning: a runner died"]


def evaluated(name, *scores):
    """A trial's folder, with an evaluation every 100 env steps."""
    Path(name).mkdir(exist_ok=True)
    rows = [{"env_steps": 100 * (i + 1), "mean": score} for i, score in enumerate(scores)]
    Path(name, "evaluations.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(name)


def test_asha_compares_trials_at_equal_env_steps_however_late_they_report():
    asha = EarlyStopping(config_with(), grace_env_steps=200)  # rungs at 200, 400, 800
    assert not asha.should_stop(evaluated("first", 0, 10, 20, 30, 99), {})
    assert not asha.should_stop(evaluated("slow start", -5), {})
    assert not asha.should_stop(evaluated("slow start", -5, 12, 13), {})
    assert asha.should_stop(evaluated("slow start", -5, 12, 13, 29), {})
    assert asha.should_stop(evaluated("behind", 50, 10, 50), {})  # the median at 200 is 11


def test_asha_reads_each_evaluation_once_and_waits_for_a_whole_line():
    asha = EarlyStopping(config_with(), grace_env_steps=200)
    assert not asha.should_stop(evaluated("first", 0, 10), {})
    folder = evaluated("second", 5)
    assert not asha.should_stop(folder, {})
    path = folder / "evaluations.jsonl"
    path.write_text(path.read_text().replace("100", "300") + '{"env_steps": 200, "mean": 1')
    assert not asha.should_stop(folder, {})
    path.write_text(path.read_text() + "}\n")
    assert asha.should_stop(folder, {})


def test_a_damaged_summary_leaves_its_trial_unfinished():
    (trial,) = sweep_over().add({})
    Path("trial").mkdir()
    for text in ('{"status": "fini', "[1]", "{}"):
        Path("trial/summary.json").write_text(text)
        assert outcome_of(Path(), trial, sweep_over()) == Outcome("unfinished")


def test_asha_recalls_its_rungs_after_a_resume_and_can_minimise_any_metric():
    Path("earlier").mkdir()
    Path("earlier/metrics.jsonl").write_text('{"num_env_steps_sampled_lifetime": 210, "learners/loss": 2}\n{"num_')
    asha = EarlyStopping(config_with(metric="learners/loss", mode="min"), grace_env_steps=200)
    asha.recall(Path("earlier"))
    rows = [{"num_env_steps_sampled_lifetime": 205, "learners/loss": loss} for loss in (None, 3, 1)]
    assert [asha.should_stop(Path(str(i)), row) for i, row in enumerate(rows)] == [False, True, False]


def test_probes_reach_every_choice_and_bound():
    points = space.probes([LETTERS, LR])
    assert {one["x"] for one in points} == set("abcd")
    assert {"1e-06", "1.0"} < {one["lr"] for one in points}
