"""The throughput benchmarks run the code that they name, and count what they say."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def exported(script, monkeypatch, tmp_path):
    monkeypatch.setattr(script("commits"), "_EXPORTS", tmp_path / "commits")
    return script("commits").code_of("HEAD")


def row(time_s, sampled, updates):
    counts = {"num_env_steps_sampled_lifetime": sampled, "num_env_steps_trained_lifetime": 64 * updates}
    return counts | {"time_total_s": time_s, "num_updates_lifetime": updates}


def test_a_window_begins_after_the_first_updates_however_late_they_come(script):
    steady_window = script("workloads").steady_window
    rows = [row(2 * i, 100 * i, max(0, 10 * (i - 10))) for i in range(16)]
    assert steady_window(rows, 4) == (rows[12], rows[14])
    assert steady_window(rows[:14], 4) is None


def test_a_rate_does_not_depend_on_where_a_fragment_falls(script):
    first, last = row(6, 2048, 20), row(16, 2048 + 2560, 84)
    assert script("workloads").rates_between(first, last, 2) == {"steps_per_s": 204.8, "samples_per_insert": 1.6}
    assert script("workloads").rates_between(first, last, None)["steps_per_s"] == 256


def test_a_comparison_gives_the_ratio_of_the_medians_and_the_settings_that_differ(script):
    compare = script("compare")
    runs = [[{"steps_per_s": x, "samples_per_insert": 4} for x in side] for side in ([1, 90, 2], [5, 6, 7])]
    table = compare.table_of({"commits": ["a", "b"], "workloads": {"pong": runs}})
    assert table == [["Env steps/s", "a", "b", "b ÷ a"], ["pong", "1, 90, 2 (4.0)", "5, 6, 7 (4.0)", "3.00"]]
    old, new = {"run_dir": "x", "replay": {"alpha": 1}}, {"run_dir": "y", "replay": {"alpha": 2, "device": "cpu"}}
    assert compare.differences(old, new) == {"replay.alpha": (1, 2)}


def test_a_summary_over_seeds_shows_the_one_that_failed(script):
    assert script("common").spread([500, 9, 480]) == "480 (9 to 500)"
    assert script("common").spread([0.991, 0.992], ".2f", " s") == "0.99 s"
    runs = [{"best": {"mean": mean}} for mean in (500, 9, 480)]
    assert script("results_page").against_target(475, runs) == "475, **missed** by 1 of 3"
    assert script("results_page").against_target(9, runs) == "9, met"


@needs_git
@pytest.mark.slow
def test_an_exported_commit_reads_its_own_configs(exported):
    ask = [sys.executable, "-P", "-c", "import rlpipe.conf; print(rlpipe.conf.__file__)"]
    assert Path(subprocess.check_output(ask, env=exported.environ, text=True).strip()).is_relative_to(exported.folder)


@needs_git
@pytest.mark.slow
def test_rays_workers_run_the_exported_commit(script, exported, monkeypatch, tmp_path):
    workloads, marks = script("workloads"), tmp_path / "marks"
    with (exported.folder / "rlpipe/runtime/ray/process.py").open("a") as source:
        source.write(
            "_enter = enter\n"
            "def enter(job, threads):\n"
            f"    print(os.getpid(), file=open({str(marks)!r}, 'a'), flush=True)\n"
            "    return _enter(job, threads)\n"
        )
    monkeypatch.setattr(workloads, "new_run_dir", lambda name: tmp_path / name)
    rates = workloads.measure_ours("run", [*workloads.WORKLOADS["ppo"], "logger=none"], 2, exported)
    assert rates["samples_per_insert"] == pytest.approx(4, rel=0.5)
    assert len(set(marks.read_text().split())) >= 3  # the runner, the learner and the evaluator


@pytest.mark.slow
def test_the_limit_counts_the_products_of_a_dense_network(script):
    job = script("common").job_of(["experiment=bench_cartpole", "cluster.cpu_graphs=false"])
    first, forward = 2 * 4 * 128, 2 * (4 * 128 + 128 * 128 + 128 * 3)
    update = 3 * forward + 2 * forward - first  # observations get no gradient
    assert script("limit").count_flops(job) == pytest.approx((forward, 4 * update), rel=0.001)


@pytest.mark.slow
def test_the_limit_counts_the_products_inside_an_lstm(script):
    job = script("common").job_of(["experiment=bench_r2d2", "cluster.cpu_graphs=false"])
    forward = 2 * (6 * 128 + 128 * 128 + (128 + 3 + 1 + 64) * 4 * 64 + (128 + 64) * 4)
    passes = (2 * (4 + 20 + 3) + 2 * (20 + 3)) / 20  # two networks with their burn-in, and the backward pass
    assert script("limit").count_flops(job) == pytest.approx((forward, 4 * passes * forward), rel=0.05)
