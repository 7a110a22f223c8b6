"""`rlpipe -m` up to its first trial: the grammar, the checks and users' YAML."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from rlpipe import ConfigError
from rlpipe.api import sweep
from rlpipe.cli.main import main
from rlpipe.config.compose import compose
from rlpipe.sweeps import record
from rlpipe.sweeps.folder import SweepFolder
from rlpipe.sweeps.grammar import amend, read
from rlpipe.sweeps.jobs import Jobs

FORMAT_1 = Path(__file__).parents[1] / "data" / "sweep-format-1"
RECIPE = "# @package _global_\nalgorithm:\n  lr: 1e-4\nstop:\n  env_steps: 1_000_000\nevaluation:\n  episodes: 1e1\n"


@pytest.fixture
def refusal(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rlpipe", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        message = capsys.readouterr().err
        assert exit.value.code == 2 and len(message.splitlines()) <= 2
        return message

    return run


def write_recipe(text, encoding="utf-8", newline="\n"):
    Path("mine/experiment").mkdir(parents=True, exist_ok=True)
    Path("mine/experiment/quick.yaml").write_text(text, encoding, newline=newline)


def test_hydras_grammar_gives_the_axes():
    words = ["replay=glob(*i*,exclude=uni*)", "algorithm.gamma=range(0,0.9,0.3)", "network.hidden=[8],[8,8]", "seed=9"]
    words += ["logger.project=choice('a,b',c)", "seed=range(1,6,2)", "run_dir=mes données, 1", "stop.time_s=null,5"]
    described = read([*words, "algorithm.lr=1,2", "algorithm.lr=3"])
    assert {axis.key: axis.values for axis in described.axes} == {
        "replay": ["prioritized"],
        "algorithm.gamma": ["0.0", "0.3", "0.6"],
        "network.hidden": ["[8]", "[8,8]"],
        "logger.project": [r"a\,b", "c"],
        "stop.time_s": ["null", "5"],
    }
    assert described.seeds == ["1", "3", "5"]
    assert described.overrides == ["run_dir=mes données, 1", "algorithm.lr=3"]


def test_quoted_choices_stay_text():
    described = read([r"+env.kwargs.x=choice('007','null','é b','it\'s','',plain,7)"])
    values = [compose(described.overrides_at(point))[0]["env"]["kwargs"]["x"] for point in described.points()]
    assert values == ["007", "null", "é b", "it's", "", "plain", 7]


@pytest.mark.parametrize(
    ("words", "checked", "trials"),
    [
        (["algorithm.lr=range(1e-4,1.01e-2,1e-4)", "replay.alpha=0.1,0.5,0.9"], 5, "300"),
        (["algorithm.n_step=shuffle(range(1,31))", "seed=range(100)"], 3, "3,000"),
    ],
)
def test_a_few_settings_stand_for_a_large_grid(words, checked, trials, capsys):
    assert len(Jobs(read(["cluster=inline", *words])).check_new()) == checked
    assert f"checking {checked} of the {trials} trials" in capsys.readouterr().out


@pytest.mark.parametrize("is_noted", [True, False])  # earlier releases did not note the first rung
def test_the_rungs_stay_when_a_resume_moves_the_limit(is_noted):
    write_recipe(RECIPE.replace("1_000_000", "900_000"))
    described = read(["experiment=quick", "sweep=asha", "cluster=inline"], "mine")

    def first_rung():
        return (jobs := Jobs(described)).grace_env_steps(jobs.check_new())

    if is_noted:
        assert first_rung() == 100_000
        write_recipe(RECIPE)
    described.save(Path())
    amend(described := record.load(Path()), ["stop.env_steps=9e6"])
    assert first_rung() == 100_000
    amend(described, ["sweep.grace_env_steps=5000"])
    assert first_rung() == 5000


def test_a_grid_expands_to_plain_command_lines_and_a_search_to_its_bounds():
    assert sweep.expand(["seed=0,1", "algorithm=apex_dqn,r2d2", "cluster=inline"]) == [
        ["cluster=inline", f"algorithm={name}", f"seed={seed}"] for name in ("apex_dqn", "r2d2") for seed in (0, 1)
    ]
    lines = sweep.expand(["sweep=optuna", "cluster.num_env_runners=tag(log,int(interval(1,64)))"])
    assert [line[1].partition("=")[2] for line in lines[1:]] == ["1", "64"]


@pytest.mark.parametrize(
    ("arguments", "cause", "cure"),
    [
        ("-m seed=range(3,3)", "seed=range(3,3) gives no values", "stops before"),
        ("-m algorithm=glob(z*)", "gives no values", "group's choices"),
        ("-m seed=range(0,3,0)", "cannot read seed=range(0,3,0)", "range(0,9,3)"),
        ("-m seed=shuffle(range(0,1000000000))", "more than 100,000 values", "a step"),
        ("-m algorithm.lr=shuffle(range(1,0,-1e-12))", "more than 100,000 values", "a step"),
        ("-m algorithm.lr=range(0,inf)", "more than 100,000 values", "a step"),
        ("-m sweep=random algorithm.lr=interval(-1e308,1e308)", "endless", "finite bounds"),
        ("-m seed=range(9999) sweep.max_concurrent=9999", "9999 trials at a time", "Lower sweep.max_concurrent"),
        ("-m algorithm.gamma=range(0,1.5,0.005)", "at algorithm.gamma=1.495:", "less than or equal to 1"),
        ("-m algorithm.n_step=range(1,100) +env.max_restarts=1,-1,2", "env.max_restarts=-1:", "greater than"),
        ("-m seed=0,1,", "cannot read", "a,b"),
        ("-m algorithm.lr=1e-3,0.001", "repeats a value", "seed=0,1,2"),
        ("-m algorithm.lr=interval(2,1)", "is empty", "lower one first"),
        ("-m algorithm.lr=tag(log,interval(0,1))", "log scale that reaches 0", "above 0"),
        ("-m algorithm.lr=tag(lgo,interval(1,2))", "unknown tag lgo", "log"),
        ("-m algorithm.lr=interval(1,2)", "a grid needs values", "sweep=random"),
        ("-m seed=range(200) algorithm.n_step=range(1,200)", "39,800 trials", "sweep.num_samples"),
        ("-m sweep=grid,asha", "cannot vary", "one value"),
        ("-m hydra.sweep.dir=x", "has no effect", "run_dir"),
        ("-m sweep.metric=episode_return_mean", "unknown metric", "evaluation/episode_return_mean"),
        (
            "-m env=gym env._target_=small.Succeeds evaluation.metric=return,success_rate",
            "cannot be ranked among",
            "sweep.metric",
        ),
        ("-m evaluation.mode=max,min", "cannot vary", "one value"),
        ("-m sweep.num_samples=0", "sweep.num_samples=0", "greater than or equal to 1"),
        ("-m algorithm=r2d2,apex_dqn algorithm.burn_in=2", "at algorithm=apex_dqn:", "unknown key algorithm.burn_in"),
        ("-m algorithm.gamma=0.9,1.5 seed=0,1", "at algorithm.gamma=1.5 seed=0:", "less than or equal to 1"),
        ("-m seed=0,-1", "at seed=-1:", "greater than or equal to 0"),
        ("-m sweep=random algorithm.batch_size=interval(32,64)", "at algorithm.batch_size=43.77", "integer"),
        ("-m sweep=asha evaluation.every_env_steps=null", "early stopping needs", "evaluation.every_env_steps"),
        ("sweep=asha", "no effect on a single run", "-m"),
    ],
)
def test_a_mistake_exits_2_before_anything_starts(refusal, arguments, cause, cure):
    message = refusal(*arguments.split())
    assert cause in message and cure in message
    assert not list(Path.cwd().iterdir())


@pytest.mark.parametrize(
    ("opening", "encoding", "newline"), [("", "utf-8-sig", "\r\n"), ("# Zoé's recipe\n---\n", "utf-8", "\n")]
)
def test_a_recipe_reads_the_same_from_any_editor(opening, encoding, newline):
    write_recipe(opening + RECIPE, encoding, newline)
    values, _ = compose(["experiment=quick"], "mine")
    assert (values["algorithm"]["lr"], values["stop"]["env_steps"]) == (1e-4, 1_000_000)


@pytest.mark.parametrize(
    ("text", "encoding", "expected"),
    [
        (RECIPE.replace("lr:", "lrr:"), "utf-8-sig", "unknown key algorithm.lrr"),
        (RECIPE + "sweep:\n  num_sampels: 3\n", "utf-8", "unknown key sweep.num_sampels"),
        (RECIPE, "utf-16", "experiment/quick is not UTF-8"),
    ],
)
def test_a_fault_in_a_recipe_is_named(refusal, text, encoding, expected):
    write_recipe(text, encoding)
    assert expected in refusal("-m", "--config-dir", "mine", "experiment=quick")


def test_a_recipe_can_hold_the_search_and_editing_it_leaves_a_running_sweep_alone():
    write_recipe(RECIPE + "hydra:\n  sweeper:\n    params:\n      algorithm.n_step: 1,3\n      seed: range(5)\n")
    described = read(["experiment=quick", "seed=7,8", "transport.kind=ray"], "mine")
    assert (described.axes[0].values, described.seeds) == (["1", "3"], ["7", "8"])
    jobs, trials = Jobs(described), described.add({"algorithm.n_step": "3"})
    first = jobs.new(trials[0], SweepFolder("outputs/2030-01-02/sweep")).config
    write_recipe(RECIPE.replace("1e-4", "0.5"))
    second = jobs.new(trials[1], SweepFolder("outputs/2030-01-02/sweep")).config
    assert (first.seed, second.seed, second.algorithm["n_step"], second.algorithm["lr"]) == (7, 8, 3, 1e-4)
    assert first.logger.group == second.logger.group == "2030-01-02-sweep:algorithm.n_step=3"
    assert second.logger.name == Path(second.run_dir).name == "algorithm.n_step=3,seed=8"


def test_a_recipes_parameters_keep_their_references_unless_those_spell_out_the_sweep(monkeypatch):
    for name, value in {"A": "hunter2", "B": "hunter3", "SEEDS": "2", "STEPS": "1,3"}.items():
        monkeypatch.setenv(name, value)
    params = {"+env.kwargs.token": "${oc.env:A},${oc.env:B}", "seed": "range(${oc.env:SEEDS})"}
    params |= {"algorithm.n_step": "${oc.env:STEPS}", "+env.kwargs.key": "${init_from}"}
    write_recipe(f"{RECIPE}init_from: ${{oc.env:A}}\nhydra: {json.dumps({'sweeper': {'params': params}})}")
    described = read(["experiment=quick"], "mine")
    assert "+env.kwargs.key=${oc.env:A}" in described.overrides and "hunter" not in described.model_dump_json()
    assert [axis.values for axis in described.axes] == [["${oc.env:A}", "${oc.env:B}"], ["1", "3"]]
    assert described.seeds == ["0", "1"]


@pytest.fixture
def finished():
    folder = Path(shutil.copytree(FORMAT_1, "sweep"))
    for trial, score in zip(json.loads((folder / "sweep.json").read_text())["trials"], [90, 10, 55, 65], strict=True):
        row = {"evaluation/episode_return_mean": score, "num_env_steps_sampled_lifetime": 900}
        (folder / trial["name"]).mkdir()
        summary = {"status": "finished", "reason": "stop.env_steps", "metrics": row}
        (folder / trial["name"] / "summary.json").write_text(json.dumps(summary))
    return folder


def test_a_finished_sweep_of_format_1_prints_its_ranking_again(finished, capsys):
    sweep.resume("sweep", [])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[3:5] == ["1 apex_dqn 0.0005 60 7.071 2/2 1,800", "2 r2d2 0.002 50 56.57 2/2 1,800"]
    assert lines[6].endswith("rlpipe cluster=inline stop.env_steps=900 algorithm=apex_dqn algorithm.lr=0.0005 seed=3")


def test_a_sweeps_folder_is_guarded(finished, refusal):
    before = (finished / "sweep.json").read_bytes()
    assert "already holds a sweep" in refusal("-m", "run_dir=sweep")
    for override, cause in [("seed=5", "cannot change"), ("replay.beta=0,1", "add values"), ("stop.x=1", "unknown")]:
        with pytest.raises(ConfigError, match=cause):
            sweep.resume("sweep", [override])
    with SweepFolder("sweep").held(), pytest.raises(ConfigError, match="another process is running"):
        sweep.resume("sweep", [])
    assert (finished / "sweep.json").read_bytes() == before
    for text, cause in [(before[:99], "damaged"), (b'{"format_version": 2}', "newer rlpipe")]:
        (finished / "sweep.json").write_bytes(text)
        with pytest.raises(ConfigError, match=cause):
            sweep.resume("sweep", [])
