"""`rlpipe report`, on a real run and on copies of it with chosen scores."""

import base64
import csv
import html
import json
import re
import shutil
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from running import rows_of, train

import rlpipe
from rlpipe.cli.commands.report import main
from rlpipe.report import figures
from rlpipe.report.runs import load_runs
from rlpipe.report.statistics import band
from rlpipe.report.study import normalised, rank_across, rank_task, sort_into_tasks
from rlpipe.store.buckets import Store

REAL = Path(__file__).parent.parent / "data" / "format-1" / "apex_dqn"
STEPS = "num_env_steps_sampled_lifetime"


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_run(name, score, seed=0, status="finished", fresh=None, **sections):
    folder = Path(shutil.copytree(REAL, Path("sweep", name), ignore=shutil.ignore_patterns("checkpoints")))
    config = yaml.safe_load((folder / "config.yaml").read_text()) | {"seed": seed, "run_dir": str(folder)}
    config |= {section: config[section] | values for section, values in sections.items()}
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    points = [{"env_steps": 400, "time_s": 1, "mean": 999}, {"env_steps": 900, "time_s": 2, "mean": score}]
    write_lines(folder / "evaluations.jsonl", points)
    summary = {"status": status, "reason": "the reason"}
    if fresh:  # the mean on fresh episodes, and half the interval's width
        summary["score"] = {"mean": fresh[0], "low": fresh[0] - fresh[1], "high": fresh[0] + fresh[1], "episodes": 50}
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def table(name):
    with Path(f"report-files/{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def tasks():
    return sort_into_tasks(load_runs([Path("sweep")])[0])


def test_a_real_run_gives_one_page_that_carries_its_figures_and_tables():
    run_dir = train("evaluation.every_env_steps=500").run_dir
    main(["outputs", str(run_dir)])
    (run,) = table("runs")
    evaluations = rows_of(run_dir, "evaluations")
    assert (run["status"], float(run["last evaluation"])) == ("finished", evaluations[-1]["mean"])
    for axis in ("env_steps", "time_s"):
        drawn = [row for row in table("curves") if (row["metric"], row["axis"]) == ("evaluation return", axis)]
        assert {float(row["x"]): float(row["mean"]) for row in drawn} == {e[axis]: e["mean"] for e in evaluations}

    page = Path("report.html").read_text()
    assert not re.search(r'<script|<link|src=|@import|href="(?!data:|#)|url\((?!#)', page)
    carried = dict(re.findall(r'download="(.+?)" href="data:.+?,(.+?)"', page))
    files = {path.name: path.read_bytes() for path in Path("report-files").iterdir()}
    assert {name: base64.b64decode(data) for name, data in carried.items()} == files
    assert page.count("<svg") == len([name for name in files if name.endswith(".svg")]) == 4


def test_settings_are_ranked_by_their_seeds_last_evaluations_without_the_failed_run():
    for seed, (slow, fast) in enumerate([(0, 10), (2, 12)]):
        make_run(f"slow{seed}", slow, seed, algorithm={"lr": 0.1})
        make_run(f"fast{seed}", fast, seed, algorithm={"lr": 0.2})
    make_run("broken", -500, 2, "failed", algorithm={"lr": 0.2})
    main(["sweep"])
    first, second = table("scores")
    columns = ["setting", "runs", "iqm", "iqm_low", "iqm_high", "behind_first_low", "behind_first_high"]
    assert [first[name] for name in columns] == ["ApexDQN, algorithm.lr=0.2", "2", "11.0", "10.0", "12.0", "", ""]
    assert [second[name] for name in columns] == ["ApexDQN, algorithm.lr=0.1", "2", "1.0", "0.0", "2.0", "8.0", "12.0"]
    assert [list(row.items())[2:] for row in table("settings")] == [[("algorithm.lr", lr)] for lr in ("0.2", "0.1")]
    assert min(float(row["lowest"]) for row in table("curves")) == 0
    page = Path("report.html").read_text()
    assert "Failed, and left out of the statistics: 1 of 5 runs" in page and "perhaps: too few runs" in page


def test_live_killed_and_damaged_runs_do_not_break_it(capsys):
    live = make_run("live", 7)
    (live / "summary.json").unlink()
    for name in ("metrics", "evaluations"):
        with (live / f"{name}.jsonl").open("ab") as file:
            file.write(b'{"env_steps": 1000, "mean": 8, "\xc3')
    starting = make_run("starting", 0, seed=1)
    for path in starting.glob("*.json*"):
        path.unlink()
    (make_run("damaged", 0) / "config.yaml").write_text("seed: [")
    main(["sweep"])
    assert [(run["run"], run["status"], run["last evaluation"]) for run in table("runs")] == [
        ("live", "unfinished", "7"),
        ("starting", "unfinished", ""),
    ]
    assert "damaged is left out" in capsys.readouterr().err
    main(["sweep/starting"])
    assert "No scores to compare" in Path("report.html").read_text()


def test_rows_that_a_resume_went_back_on_are_dropped_and_shares_are_weighted_by_time():
    folder = make_run("run", 1)
    rows = [(100, 1, 0.8), (900, 9, 1.0), (400, 4, 0.4)]
    keys = ("learners/wait_fraction", "profile/backward")
    write_lines(
        folder / "metrics.jsonl", [{STEPS: steps, "time_total_s": t} | dict.fromkeys(keys, x) for steps, t, x in rows]
    )
    main(["sweep"])
    (row,) = table("time")
    assert [float(row[key]) for key in ("env steps/s", *keys)] == pytest.approx([100, 0.5, 0.5])  # (0.8 + 3 * 0.4) / 4


def test_seeds_stay_one_setting_when_a_sweeps_resume_extended_only_some():
    make_run("reached the goal", 500, 0, stop={"env_steps": 900})
    make_run("extended", 100, 1, stop={"env_steps": 2000})
    assert len(tasks()["CartPole-v1"]) == 2
    Path("sweep/sweep.json").write_text(json.dumps({"resume_overrides": ["stop.env_steps=2e3", "~env.kwargs.x"]}))
    (runs,) = tasks()["CartPole-v1"].values()
    assert [repr(run.settings["stop.env_steps"]) for run in runs] == ["2000", "2000"]


def test_names_and_values_stay_text():
    markup, formula = '</svg><script>alert("é")</script> $\\x$', '=SUM(1,2)&"\n"'
    make_run("=1+1 <b>", -3, env={"id": "@Maze-v0"}, network={"encoder": markup})
    make_run("other", -4, env={"id": "@Maze-v0"}, network={"encoder": formula})
    main(["sweep"])
    page = Path("report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "<b>" not in page and markup in html.unescape(page)
    assert "$\\x$" in "".join(ElementTree.parse("report-files/1-Maze-v0-evaluation.svg").getroot().itertext())
    assert [row["network.encoder"] for row in table("settings")] == [markup, f"'{formula}"]
    run = table("runs")[0]
    assert (run["run"], run["task"], run["last evaluation"]) == ("'=1+1 <b>", "'@Maze-v0", "-3")


def test_atari_games_are_pooled_on_the_human_scale_though_their_tuned_settings_differ():
    # Random and human scores: Pong -20.7 and 14.6, Breakout 1.7 and 30.5.
    for game, lr, scores in [("pong", 0.1, [-20.7, 14.6]), ("breakout", 0.2, [16.1, 59.3])]:
        for seed, score in enumerate(scores):
            make_run(
                f"{game}{seed}", score, seed, env={"kind": "atari", "id": None, "game": game}, algorithm={"lr": lr}
            )
    (ranking,) = rank_across(tasks())
    (standing,) = ranking.standings
    assert (ranking.unit, standing.setting) == ("human-normalised score", "ApexDQN")
    assert sorted(standing.scores) == pytest.approx([0, 0.5, 1, 2])
    assert standing.iqm.value == pytest.approx(0.75)


def test_other_tasks_are_pooled_from_worst_run_to_best_for_the_settings_that_ran_on_all():
    for size, scores in [(3, {1: 10, 2: 30, 3: 50}), (5, {1: -4, 2: -2})]:
        for n_step, score in scores.items():
            make_run(f"{size}-{n_step}", score, env={"kwargs": {"size": size}}, algorithm={"n_step": n_step})
    assert list(tasks()) == ["CartPole-v1, env.kwargs.size=3", "CartPole-v1, env.kwargs.size=5"]
    (ranking,) = rank_across(tasks())
    assert [(standing.setting, standing.scores) for standing in ranking.standings] == [
        ("ApexDQN, algorithm.n_step=2", [0.5, 1]),
        ("ApexDQN, algorithm.n_step=1", [0, 0]),
    ]


def test_algorithms_whose_classes_share_a_name_stay_apart():
    for number, module in enumerate(["rlpipe.algorithms.ppo", "rlpipe.interop.baselines", "mine"]):
        make_run(f"run{number}", 1, algorithm={"_target_": f"{module}.PPO"})
    assert [name.partition(",")[0] for name in tasks()["CartPole-v1"]] == ["PPO", "RLlib-PPO", "PPO"]


def test_of_many_settings_the_figures_show_the_best_ten_and_the_tables_all():
    for n_step in range(1, 13):
        make_run(f"run{n_step}", n_step, algorithm={"n_step": n_step})
    main(["sweep"])
    drawn = re.findall(r"n_step=(\d+)</text>", Path("report-files/1-CartPole-v1-evaluation.svg").read_text())
    assert sorted(map(int, drawn)) == list(range(3, 13))
    assert len(table("scores")) == 12


def test_a_long_history_is_never_held_and_its_tables_count_every_row():
    folder, count = make_run("run", 1), 10_000
    others = {f"learners/other{number}": number + 0.5 for number in range(10)}
    rows = (
        {STEPS: 10 * n, "time_total_s": n, "env_runners/episode_return_mean": n, "learners/wait_fraction": n % 4 / 4}
        for n in range(1, count + 1)
    )
    write_lines(folder / "metrics.jsonl", (row | others for row in rows))
    means = ({"env_steps": 10 * n, "time_s": n, "mean": 99 if n == 4321 else n % 7} for n in range(1, count + 1))
    write_lines(folder / "evaluations.jsonl", means)
    tracemalloc.start()
    try:
        (run,), _ = load_runs([folder])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 300 * count  # a row as a dict takes over 1,000 bytes
    assert (run.score, run.progress.best, run.last(STEPS)) == (count % 7, 99, 10 * count)
    assert run.progress.shares == {"learners/wait_fraction": 0.375}
    assert max(map(len, run.progress.curves.values())) <= 2000
    assert run.progress.curves["training return", "env_steps"][[0, -1]].tolist() == [[10, 1], [10 * count, count]]


def test_of_a_url_only_what_is_read_is_fetched_and_each_run_counts_once(monkeypatch):
    for seed in range(2):
        (make_run(f"run{seed}", seed, seed) / "policy.safetensors").write_text("large")
    rows = [{STEPS: steps, "time_total_s": 1} for steps in range(300)]
    write_lines(Path("sweep/run0/metrics.jsonl"), rows[:-1])
    block = Path("sweep/run0/metrics.jsonl.blocks", str(Path("sweep/run0/metrics.jsonl").stat().st_size))
    block.parent.mkdir()
    write_lines(block, rows[-1:])
    fetched, download, url = [], Store.download, f"file://{Path.cwd()}/sweep"
    monkeypatch.setattr(Store, "download", lambda store, name, to: fetched.append(to.name) or download(store, name, to))
    monkeypatch.setattr("rlpipe.report.runs._LARGE_BYTES", 10_000)
    runs, _ = load_runs([url, f"{url}/run0/"])
    assert [(run.name, run.last(STEPS)) for run in runs] == [("run0", 299), ("run1", 935)]
    assert set(fetched) == {"config.yaml", "summary.json", "metrics.jsonl", "evaluations.jsonl"}
    with pytest.raises(rlpipe.ConfigError, match=f"{url}/none holds no run"):
        load_runs([f"{url}/none"])


def test_runs_are_compared_on_the_environment_that_scored_them():
    test_on = {"env": {"kwargs": {"size": 7}}}
    make_run("a", 1, env={"kwargs": {"size": 3}}, evaluation=test_on)
    make_run("b", 2, env={"kwargs": {"size": 5}}, evaluation=test_on | {"stochastic": True})
    make_run("c", 90, env={"kwargs": {"size": 3}})
    small = "ApexDQN, env.kwargs.size=3, evaluation.stochastic="
    assert {name: list(task) for name, task in tasks().items()} == {
        "CartPole-v1, env.kwargs.size=7": [f"{small}false", "ApexDQN, env.kwargs.size=5, evaluation.stochastic=true"],
        "CartPole-v1, env.kwargs.size=3": [f"{small}false"],
    }
    main(["sweep"])
    assert [run["evaluated"] for run in table("runs")] == ["held-out", "held-out, stochastic", ""]
    page = Path("report.html").read_text()
    assert "held-out environment, with env.kwargs.size=7: 2 of 2 runs" in page and "from the policy: 1 of 2" in page


def test_a_held_out_game_is_normalised_by_its_own_reference_scores():
    make_run("run", 30.5, env={"kind": "atari", "id": None, "game": "pong"}, evaluation={"env": {"game": "breakout"}})
    (run,), _ = load_runs(["sweep"])
    assert normalised(run) == pytest.approx(1)


def test_neither_a_new_keys_default_nor_the_form_of_the_actions_makes_another_task():
    make_run("old", 1)
    make_run("new", 1, 1, env={"wrappers": [], "factored_actions": False}, evaluation={"stochastic": False})
    make_run("factored", 1, env={"factored_actions": True})
    assert {setting: len(runs) for setting, runs in tasks()["CartPole-v1"].items()} == {
        "ApexDQN, env.factored_actions=true": 1,
        "ApexDQN, env.factored_actions=false": 2,
    }


def test_a_seed_that_never_spoke_of_success_counts_with_a_rate_of_zero():
    points = [
        {"env_steps": 400, "time_s": 1, "mean": 0},
        {"env_steps": 900, "time_s": 2, "mean": 1, "success_rate": 0.5},
    ]
    write_lines(make_run("a", 1) / "evaluations.jsonl", points)
    make_run("b", 0, 1)
    main(["sweep"])
    assert [run["last success rate"] for run in table("runs")] == ["0.5", "0.0"]
    assert [row["success_rate"] for row in table("scores")] == ["0.25"]
    drawn = [row for row in table("curves") if (row["metric"], row["axis"]) == ("evaluation success rate", "env_steps")]
    assert [row["mean"] for row in drawn] == ["0.0", "0.25"]
    assert '<td class="number">0.25</td>' in Path("report.html").read_text()
    assert Path("report-files/1-CartPole-v1-success.svg").exists()


@pytest.mark.parametrize("has_file", [True, False])
def test_evaluations_from_before_a_resume_changed_the_task_do_not_score_the_run(has_file):
    def scores(*evaluations):
        names = ("evaluation/env_steps", "evaluation/episode_return_mean", "evaluation/best_return_mean")
        rows = [dict(zip(names, each, strict=False)) for each in evaluations]
        write_lines(
            folder / "metrics.jsonl", [{STEPS: 10 * n, "time_total_s": n} | row for n, row in enumerate(rows, 1)]
        )
        lines = [{"env_steps": each[0], "mean": each[1]} for each in dict.fromkeys(evaluations) if each and has_file]
        write_lines(folder / "evaluations.jsonl", lines)
        (run,), _ = load_runs([folder])
        return run.score, run.progress.best

    folder, old = make_run("run", 1), [(10, 90, 90), (20, 80, 90), (20, 80, 90)]
    assert scores(*old) == (80, 90)
    assert scores(*old, ()) == (None, None)
    assert scores(*old, (30, 70, 85)) == (70, 90)  # more episodes have shown the best policy to be a lucky one
    assert scores(*old, (), (50, 7, 7), (60, 5, 7)) == (5, 7)


def test_evaluations_before_the_one_that_ranks_anew_are_not_the_runs_best():
    rows = [{"env_steps": 1, "mean": 90}, {"env_steps": 2, "mean": 7, "ranked_anew": 1}, {"env_steps": 3, "mean": 5}]
    write_lines(make_run("run", 1) / "evaluations.jsonl", rows)
    (run,), _ = load_runs(["sweep"])
    assert (run.score, run.progress.best) == (5, 7)


def texts_in(name):
    return [text.strip() for text in ElementTree.parse(f"report-files/{name}.svg").getroot().itertext() if text.strip()]


def test_a_search_over_three_keys_names_each_and_draws_the_score_against_each():
    # The learning rate alone tells these runs apart, and n_step alone makes their scores.
    for lr, n_step, hidden in [(0.1, 1, [8]), (0.001, 5, [8]), (0.01, 3, [4, 4])]:
        make_run(f"run{lr}", 0, fresh=(n_step, 0.5), algorithm={"lr": lr, "n_step": n_step}, network={"hidden": hidden})
    main(["sweep"])
    assert table("scores")[0]["setting"] == "ApexDQN, algorithm.lr=0.001, algorithm.n_step=5, network.hidden=[8]"
    assert {"algorithm.lr", "algorithm.n_step", "network.hidden", "[4, 4]"} < set(texts_in("1-CartPole-v1-keys"))
    svg = Path("report-files/1-CartPole-v1-keys.svg").read_text()
    panel = svg.partition('id="axes_2"')[2].partition('id="axes_3"')[0]
    points = sorted(
        (float(x), float(y)) for x, y in re.findall(r'x="(\S+)" y="(\S+)" style="fill: #\w+; fill-op', panel)
    )
    assert len(points) == 3 and np.corrcoef(np.transpose(points))[0, 1] == pytest.approx(-1)  # SVG's y points down


def test_a_key_that_is_tuned_for_each_task_does_not_split_a_setting_across_tasks():
    for size, beta in [(3, 0.4), (5, 0.6)]:
        make_run(f"p{size}", 2, env={"kwargs": {"size": size}}, replay={"prioritized": True, "beta": beta})
        make_run(f"u{size}", 1, env={"kwargs": {"size": size}}, replay={"prioritized": False, "beta": 0.0})
    assert [standing.setting for standing in rank_across(tasks())[0].standings] == [
        "ApexDQN, replay.prioritized=true",
        "ApexDQN, replay.prioritized=false, replay.beta=0.0",
    ]


@pytest.mark.parametrize(
    ("seeds", "margin", "conclusion"),
    [(1, 0.1, "too few seeds"), (1, 0.6, "No clear winner"), (5, 0.6, "clearly ahead"), (5, 2, "No clear winner")],
)
def test_the_score_on_fresh_episodes_ranks_and_overlapping_intervals_crown_nobody(seeds, margin, conclusion):
    for seed in range(seeds):
        make_run(f"lucky{seed}", 100, seed, fresh=(1, margin), algorithm={"lr": 0.1})
        make_run(f"good{seed}", 0, seed, fresh=(2, margin), algorithm={"lr": 0.2})
    ranking = rank_task(*tasks().popitem())
    first, half = ranking.standings[0], margin / seeds**0.5
    assert (first.setting, first.iqm.interval) == ("ApexDQN, algorithm.lr=0.2", pytest.approx((2 - half, 2 + half)))
    assert conclusion in ranking.conclusion


def test_a_cost_ranks_lowest_first_and_a_run_without_a_score_is_marked():
    cost = {"metric": "info/cost", "mode": "min"}
    make_run("dear", 0, fresh=(9, 1), algorithm={"lr": 0.1}, evaluation=cost)
    make_run("cheap", 0, fresh=(2, 1), algorithm={"lr": 0.2}, evaluation=cost)
    live = make_run("live", 0, status="interrupted", algorithm={"lr": 0.3}, evaluation=cost)
    write_lines(live / "metrics.jsonl", [{STEPS: 900, "time_total_s": 2, "evaluation/info/cost": 5}])
    make_run("of the return", 500)
    main(["sweep"])
    pooled = [row for row in table("scores") if row["unit"] == "info/cost (lower is better)"]
    assert [(row["iqm"], row["behind_first"]) for row in pooled] == [("2.0", ""), ("5.0", "3.0"), ("9.0", "7.0")]
    assert [(run["run"], run["score"], run["score high"], run["ranked by"]) for run in table("runs")][:3] == [
        ("cheap", "2", "3", "score"),
        ("dear", "9", "10", "score"),
        ("live", "", "", "last evaluation"),
    ]
    assert "ranked by the last evaluation: 2 of 4 runs" in Path("report.html").read_text()


def test_credentials_reach_no_page_table_or_file_name_and_references_stay():
    for token in ("hunter2/one", "hunter2/two"):
        kwargs = {"api_token": token, "db": "postgres://me:hunter2pw@host", "user": "${oc.env:WHO}"}
        folder = make_run(f"env.kwargs.api_token={token.replace('/', '_')},seed=0", 1, env={"kwargs": kwargs})
    (folder / "summary.json").write_text(
        json.dumps({"status": "failed", "reason": f"401 for {token} in {kwargs['db']}"})
    )
    make_run("env.kwargs.api_token=hunter2-cut-short", 1, env={"kwargs": kwargs | {"user": "me"}})
    main(["sweep"])
    files = [Path("report.html"), *Path("report-files").iterdir()]
    assert not [path for path in files if "hunter2" in path.name + path.read_text()]
    assert len({run["task"] for run in table("runs")}) == 3
    assert {row["env.kwargs.user"] for row in table("settings")} == {"${oc.env:WHO}", "me"}


def test_runs_that_may_differ_in_an_environment_variable_get_a_warning():
    for seed in range(2):
        make_run(f"run{seed}", 1, seed, algorithm={"lr": "${oc.env:LR}"}, env={"kwargs": {"token": "${oc.env:T}"}})
    main(["sweep"])
    assert '"warning">algorithm.lr came from environment variables' in Path("report.html").read_text()


def test_a_projects_own_config_hides_no_runs_and_a_malformed_one_is_left_out():
    make_run("run", 1)
    Path("config.yaml").write_text("{algorithm: {lr: 0.1}, env: {id: CartPole-v1}}")
    with (make_run("edited", 1) / "config.yaml").open("a") as file:
        file.write("callbacks: [mine]\n")
    runs, problems = load_runs(["."])
    assert ([run.name for run in runs], problems) == (["run"], ["edited is left out: its config.yaml cannot be read"])


def test_a_new_report_removes_the_last_ones_files_and_no_others(monkeypatch):
    monkeypatch.setattr("rlpipe.report.page._LARGEST_CARRIED", 300)
    folder = make_run("run", 1)
    main(["sweep"])
    assert 'download="curves.csv"' not in Path("report.html").read_text() and table("curves")
    Path("report-files/1-mine-scores.svg").touch()
    for path in folder.glob("*.jsonl"):
        path.unlink()
    main(["sweep"])
    assert {path.name for path in Path("report-files").iterdir()} == {"1-mine-scores.svg", "runs.csv", "settings.csv"}


def test_a_curve_is_dashed_throughout_if_a_seed_had_ended_before_it_and_its_axis_shows_whole_values():
    ended, late = np.array([[1, 10_000.1]]), np.array([[5, 10_000.2], [6, 10_000.3], [7, 10_000.4]])
    bands = {axis: {"setting": band([ended, late])} for axis in figures.AXES}
    svg = figures.curves("return", bands, dict.fromkeys(figures.AXES, ()), {"setting": "#123456"})
    dashed = re.findall(r'<path d="([^"]+)"[^>]*stroke-dasharray[^>]*#123456', svg)
    assert [path.count("L") for path in dashed] == [2, 2]
    assert re.search(r">10000\.\d+</text>", svg)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: DIR"),
        (["nowhere"], "nowhere is not a folder"),
        (["sweep", "empty"], "empty holds no run"),
        (["sweep", "--out", "report.pdf"], "not the name of an .html file"),
        (["sweep", "--out", "sweep/run/config.yaml/report.html"], "cannot write .*Not a directory"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    make_run("run", 1)
    Path("empty").mkdir()
    with pytest.raises(rlpipe.ConfigError, match=message):
        main(arguments)


def test_runs_that_share_out_a_games_agents_differently_are_settings_of_one_task():
    make_run("shared", 1)
    make_run("apart", 2, env={"policies": {"a": ["a*"], "b": ["b*"]}, "global_state": True})
    (task,) = tasks().values()
    assert len(task) == 2
