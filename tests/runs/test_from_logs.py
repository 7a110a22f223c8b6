"""Runs that learn from a dataset: their clock, their choice of the best policy, and their life as runs."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from logs import BRIEF, learn, log_the_valve, write_logs
from running import COMMAND, PATIENCE_S, rows_of, summary_of, wandb_records

import rlpipe
from rlpipe.acting.held_out import by_episode
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.learning.loop import LearnerLoop
from rlpipe.runtime.held_out import is_clearly_below
from rlpipe.runtime.inline import InlineRunners
from rlpipe.sources.dataset import split_of
from rlpipe.sources.episodes import Episodes
from rlpipe.spec.lineup import SOLE
from rlpipe.store.checkpoints import load_checkpoint

VALVE = "env=gym", "env._target_=logs.Valve"
UPDATES = "num_updates_lifetime"


def test_budgets_schedules_evaluations_and_snapshots_count_updates(capsys):
    log_the_valve()
    gaps = "evaluation.every_env_steps=50", "checkpoint.snapshot_every_env_steps=70"
    result = learn("bc", "algorithm.lr=[[0,0.02],[246,0.01]]", *gaps, updates=123, quiet=False)
    row = result.metrics
    assert (row[UPDATES], row["num_env_steps_sampled_lifetime"], row["schedules/lr"]) == (123, 0, pytest.approx(0.015))
    assert [each["updates"] for each in rows_of(result.run_dir, "evaluations")] == [50, 100, 123]
    assert [load_checkpoint(result.run_dir, name).snapshot.counters.updates for name in (70, "latest")] == [70, 123]
    assert row["evaluation/held_out"] < 0 and row["evaluation/episode_return_mean"] is None
    assert (summary_of(result.run_dir)["reason"], result.score.episodes) == ("stop.updates", 20)
    printed = capsys.readouterr().out
    assert "400 steps in 400 episodes with a mean return of -5, 40 steps held out" in printed
    assert "123 updates in" in printed and "held-out score" in printed and "env steps" not in printed


def test_a_resumed_run_has_the_weights_of_one_that_never_stopped():
    log_the_valve(noise=5)
    whole, part = (learn("iql", updates=updates).run_dir for updates in (60, 21))
    assert rlpipe.resume(part, ["stop.updates=60"], quiet=True).metrics[UPDATES] == 60
    np.testing.assert_equal(*(load_checkpoint(each, "latest").snapshot.weights for each in (whole, part)))


@pytest.mark.slow
def test_updates_that_were_lost_with_a_checkpoint_are_made_again():
    log_the_valve()
    run_dir = learn("bc", updates=20).run_dir
    rlpipe.resume(run_dir, ["stop.updates=50"], quiet=True)
    (run_dir / "checkpoints/state-50.safetensors").unlink()
    assert rlpipe.resume(run_dir, ["stop.updates=60"], quiet=True).metrics[UPDATES] == 50 + 40


def test_no_held_out_step_is_trained_on_or_shapes_the_scaler():
    write_logs(np.arange(100).repeat(3)[:, None], [0] * 200, [0] * 200, [2] * 100, [False] * 100, spaces.Discrete(2))
    job = prepare(*compose(["algorithm=bc", "env=none", "data.path=plant", *BRIEF]), print)
    trainee, split = LearnerLoop(job, InlineRunners(job)).trainees[SOLE], split_of(job.config, job.spec)
    drawn = {x for _ in range(20) for x in trainee.feed.sample(8).batch.obs["obs"][:, 0].tolist()}
    assert drawn == set(split.training) and len(drawn) == 90
    assert trainee.learner.module.encoder.branches[0].shift == pytest.approx(split.training.mean())


@pytest.mark.slow
def test_a_policy_that_has_memorised_noise_is_not_the_best_and_the_review_says_so(capsys):
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=1000)
    write_logs(rng.normal(size=(1200, 8)), actions, [0] * 1000, [5] * 200, [True] * 200, spaces.Discrete(2))
    result = learn("bc", "data.held_out=0.5", "algorithm.lr=3e-3", "network.hidden=[64,64]", updates=1000)
    assert load_checkpoint(result.run_dir).snapshot.counters.updates < 250
    assert "has overfitted its 1,000 steps" in capsys.readouterr().err


def test_only_a_gap_that_the_episodes_agree_on_is_clear():
    merits = np.array([0.0, 10, 20, 30])
    assert is_clearly_below(merits, merits + np.array([0.1, 0.2, 0.1, 0.2]))
    assert not is_clearly_below(merits, merits + np.array([9, -4, 5, -2]))
    assert not is_clearly_below(merits[:2], merits[:2] + np.array([1, 2]))  # three standard errors, but of only two


def test_each_held_out_step_counts_alike_whatever_its_episodes_length():
    episodes = Episodes({}, np.zeros(4), np.zeros(4), np.array([1, 3]), np.zeros(2, bool))
    assert by_episode(np.array([4.0, 0, 0, 0]), episodes).tolist() == [2.5, -0.5]


def test_an_environment_only_evaluates_and_its_bounds_may_be_wider_than_those_seen():
    log_the_valve()
    result = learn("bc", "algorithm.lr=1e-2", env=VALVE)
    assert result.score.mean == pytest.approx(-5, abs=0.7)
    assert (result.metrics["num_env_steps_sampled_lifetime"], result.metrics["replay/size"]) == (0, 400)


@pytest.mark.slow
def test_a_policy_far_below_the_logs_in_the_environment_is_named(capsys):
    obs = np.linspace(-1, 1, 100)[:, None]  # the sensor has the other sign in the environment
    write_logs(obs.repeat(2, 0), 50 - 20 * obs, [0] * 100, [1] * 100, [True] * 100, spaces.Box(0, 100, (1,)))
    learn("bc", "evaluation.episodes=64", "evaluation.every_env_steps=null", env=VALVE, updates=1000)
    assert "well below the 0 of the logged episodes" in capsys.readouterr().err


def test_an_online_run_stops_at_its_updates_too():
    words = [*BRIEF, "replay.learning_starts=64", "evaluation.episodes=1", "stop.updates=13"]
    assert rlpipe.train(words, quiet=True).metrics[UPDATES] == 13


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algorithm=sac env=none", "cannot train with env=none.\nTo learn from logs alone, use algorithm=iql"),
        ("algorithm=sac env=pendulum data.path=plant", "(?s)cannot train on data.path.*replay.demonstrations="),
        ("algorithm=iql env=none", "has none.\nAdd data.path="),
        ("algorithm=bc data.path=plant", "(?s)has other observations.*add env=none"),
        ("algorithm=bc env=none data.path=nowhere", "^data.path=nowhere is no Minari dataset"),
        ("algorithm=bc env=none data.path=plant/data/metadata.json", "(?s)is a file.*rlpipe import"),
        ("algorithm=bc env=none data.path=plant stop.env_steps=9", "Give its budget as stop.updates"),
        ("algorithm=bc env=none data.path=plant stop.eval_return=9", "stop.eval_return needs an environment"),
        ("algorithm=bc env=none data.path=plant", "has 10 steps, too few to hold some out"),
    ],
)
def test_what_does_not_go_together_is_refused_with_the_cure(words, message):
    log_the_valve(10)
    with pytest.raises(rlpipe.ConfigError, match=message):
        rlpipe.train([*BRIEF, *words.split()])


def test_a_dataset_beyond_the_memory_is_refused_before_it_is_read():
    log_the_valve(30)
    path = Path("plant/data/metadata.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"total_steps": 10**12}))
    path.with_name("main_data.hdf5").write_text("not to be read")
    with pytest.raises(rlpipe.ConfigError, match=r"^data.path=plant, with 1,000,000,000,030 rows, needs [\d,.]+ GB"):
        learn("bc")


@pytest.mark.slow
def test_wandb_draws_the_curves_against_updates():
    log_the_valve()
    words = ["algorithm=bc", "env=none", "data.path=plant", "cluster=inline", "logger.mode=offline", "stop.updates=200"]
    records = list(wandb_records(rlpipe.train(words, quiet=True).run_dir))
    axes = {each.metric.name or each.metric.glob_name: each.metric.step_metric for each in records}
    assert (axes["*"], axes["evaluation/held_out"]) == (UPDATES, "evaluation/env_steps")


@pytest.mark.slow
def test_two_learners_on_ray_share_each_batch_and_resume():
    log_the_valve()
    words = ["algorithm=iql", "env=none", "data.path=plant", *BRIEF[1:], "cluster.num_learners=2", "stop.updates=150"]
    first = rlpipe.train(words, quiet=True)
    assert (first.metrics[UPDATES], first.metrics["num_env_steps_trained_lifetime"]) == (150, 150 * 32)
    assert rlpipe.resume(first.run_dir, ["cluster=inline", "stop.updates=200"], quiet=True).metrics[UPDATES] == 200


@pytest.mark.slow
@pytest.mark.parametrize("search", ["grid", "pbt"])
def test_a_sweep_ranks_by_the_held_out_score_and_counts_updates(search):
    log_the_valve()
    words = ["algorithm=bc", "env=none", "data.path=plant", *BRIEF, "stop.updates=200", "run_dir=swept"]
    words += ["sweep.interval_env_steps=100"] * (search == "pbt")
    words += [f"sweep={search}", "algorithm.lr=1e-7,1e-2"]
    printed = subprocess.check_output([*COMMAND, "-m", *words], text=True, timeout=PATIENCE_S)
    assert "at 200 updates" in printed and "env steps" not in printed
    assert ("takes the weights of algorithm.lr=0.01" if search == "pbt" else "\n1     0.01") in printed
    subprocess.check_output([*COMMAND, "report", "swept", "--out", "report.html"], timeout=PATIENCE_S)


@pytest.mark.slow
@pytest.mark.parametrize("search", ["asha", "optuna"])
def test_a_search_finds_the_better_rate_by_the_held_out_merit(search):
    log_the_valve()
    words = ["algorithm=bc", "env=none", "data.path=plant", *BRIEF, "stop.updates=400", "run_dir=swept"]
    words += [f"sweep={search}", "sweep.num_samples=6", "algorithm.lr=choice(1e-7,1e-2)"]
    printed = subprocess.check_output([*COMMAND, "-m", *words], text=True, timeout=PATIENCE_S)
    assert "\n1     0.01" in printed and "env steps" not in printed


@pytest.mark.slow
def test_the_guide_runs_as_it_stands_and_its_onnx_file_beats_the_operator():
    root = Path(__file__).parents[2]
    shutil.copy(root / "examples/plant.py", ".")
    programs, names, printed = {"rlpipe": COMMAND, "python": [sys.executable]}, {}, ""
    for kind, code in re.findall(r"^```(sh|python)\n(.*?)^```", (root / "docs/from_logs.md").read_text(), re.S | re.M):
        if kind == "python":
            exec(code, names)
        else:
            program, *words = shlex.split(code.replace("\\\n", ""))
            printed += subprocess.check_output([*programs[program], *words], text=True, timeout=PATIENCE_S)
    assert names["valve"][0] > 60 and names["valve"][1] < 20 and "better than the controller" in printed
    tank, total = runpy.run_path("plant.py")["Tank"](), 0
    for seed in range(20):
        obs, _ = tank.reset(seed=1000 + seed)
        for _ in range(50):
            obs, reward, *_ = tank.step(names["session"].run(["action"], {"obs": obs[None]})[0][0])
            total += reward / 20
    logged = float(re.search(r"Return +mean (\S+),", printed)[1])
    first, *later = (row["mean"] for row in rows_of("tuned", "evaluations"))
    assert total > 0.6 * logged and first > 0.6 * logged and min(later) > 0.6 * logged  # all are negative
