"""The command's answers, right and wrong."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
import yaml
from running import COMMAND, SMALL, summary_of, train

import rlpipe
from rlpipe.compat import machine
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare

CONF = Path(__file__).parents[2] / "conf"


@pytest.mark.parametrize(
    ("arguments", "cause", "cure"),
    [
        ("algorithm=apex_dq", "unknown algorithm apex_dq", "Did you mean apex_dqn?"),
        ("experiment=pong_apex", "unknown experiment", "pong_apex_cpu"),
        ("algoritm=r2d2", "unknown key algoritm", "Did you mean algorithm?"),
        ("env.max_restarts=3", "env.max_restarts is a new key", "+env.max_restarts=VALUE"),
        ("algorithm.gama=0.9", "unknown key algorithm.gama", "algorithm.gamma"),
        ("+replay.capacty=5", "unknown key replay.capacty", "capacity"),
        ("env.kwargs.size=5", "is a new key", "+env.kwargs.size"),
        ("env=gym", "needs an id", "env.id="),
        ("env=gym env.id=CartPol-v1", "unknown environment CartPol-v1", "CartPole-v1"),
        ("env=gym env.id=nowhere:Maze-v0", "needs the module nowhere", "working directory"),
        ("env=atari env.game=pongg", "unknown Atari game", "Did you mean pong?"),
        ("env=minatar env.game=brekout", "unknown MinAtar game", "breakout"),
        ("env=gym env.id=Pendulum-v1", "needs discrete actions", "Discrete"),
        ("algorithm.lr=-1", "algorithm.lr=-1", "greater than 0"),
        ("algorithm.lr=nan", "algorithm.lr=nan", "finite"),
        ("algorithm.gamma=1.5", "algorithm.gamma=1.5", "less than or equal to 1"),
        ("stop.env_steps=many", "stop.env_steps='many'", "integer"),
        ("stop.env_steps=1.5", "stop.env_steps=1.5", "integer"),
        ("cluster.num_env_runners=0", "without a runner", "transport=redis"),
        ("replay.capacity=100", "smaller than the warm-up", "replay.learning_starts"),
        ("env=atari replay.capacity=1e9", "GB of memory", "Lower replay.capacity"),
        ("algorithm=r2d2 algorithm.core_size=4096 algorithm.overlap=19 replay.capacity=1e8", "GB of", "Lower replay"),
        ("cluster.num_env_runners=100000", "100001 workers", "Lower cluster.num_env_runners"),
        ("network=nature_cnn", "needs images", "network=mlp"),
        ("init_from=nowhere", "holds no checkpoint", "run's folder"),
        ("logger.mode=online", "API key", "wandb login"),
        ("seed=1,2", "several values", "[a,b]"),
        ("seed=[1", "cannot read the override", "seed=[1"),
        ("train", "not an override", "KEY=VALUE"),
        ("--fast", "unknown option --fast", "--help"),
        ("algorithm=r2d2 algorithm.overlap=20", "not below algorithm.sequence_length=20", "Lower the overlap"),
        ("algorithm=r2d2 replay.capacity=150 replay.learning_starts=100", "too small for one batch", "Raise it"),
        ("eval nowhere", "holds no checkpoint", "run's folder"),
        ("eval nowhere --episodes 0", "--episodes must be at least 1", "--help"),
        pytest.param(
            "cluster=gpu",
            "needs 1 GPU",
            "cluster=local",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_cure_and_leaves_nothing(command, arguments, cause, cure):
    status, _, message = command(*arguments.split())
    assert status == 2
    assert cause in message and cure in message
    assert len(message.splitlines()) <= 2
    assert not list(Path.cwd().iterdir())


def test_a_run_dir_that_holds_a_run_is_left_untouched(command):
    train("run_dir=run")
    before = Path("run/summary.json").read_bytes()
    status, _, message = command("run_dir=run")
    assert (status, "already holds a run" in message) == (2, True)
    assert Path("run/summary.json").read_bytes() == before


def test_more_runners_than_cores_get_a_warning():
    warnings = []
    prepare(*compose([f"cluster.num_env_runners={machine.num_cores() + 1}"]), warnings.append)
    assert len(warnings) == 1 and "share" in warnings[0]


@pytest.mark.parametrize("name", ["mes données (1)", "it's, 100% [new]", "007"])
def test_any_folder_name_works_without_quotes(name):
    assert train(f"run_dir={name}", "stop.env_steps=100").run_dir == Path.cwd() / name


@pytest.mark.parametrize("count", ["100000", "100_000", "1e5"])
def test_counts_are_read_in_each_spelling(count):
    assert prepare(*compose([f"stop.env_steps={count}"]), print).config.stop.env_steps == 100_000


def test_cartpoles_goal_does_not_follow_another_id():
    assert compose([])[0]["stop"]["eval_return"] == 495
    assert compose(["env.id=Acrobot-v1"])[0]["stop"]["eval_return"] is None


@pytest.mark.parametrize("text", ["seed: 7\n", "defaults:\n  - override /env: minatar\n"])
def test_a_recipe_without_its_header_is_told_so(command, text):
    Path("experiment").mkdir()
    Path("experiment/quick.yaml").write_text(text)
    status, _, message = command("--config-dir", ".", "experiment=quick")
    assert (status, "first line: # @package _global_" in message) == (2, True)


def test_a_users_own_recipe_comes_from_config_dir(command):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/quick.yaml").write_text("# @package _global_\nseed: 7\nalgorithm:\n  lr: 1e-4\n")
    status, out, _ = command(
        "--config-dir", "mine", "experiment=quick", "cluster=inline", "logger=none", "run_dir=run", *SMALL
    )
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (status, config["seed"], config["algorithm"]["lr"]) == (0, 7, 1e-4)
    assert "finished at stop.env_steps" in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--help", "algorithm: a2c, agent57, apex_dpg, apex_dqn, bc, impala, iql, ppo, r2d2"),
        ("--cfg job algorithm=r2d2", "burn_in:"),
        ("-sc install=bash", "complete "),
    ],
)
def test_hydras_own_flags_work(arguments, expected):
    assert expected in subprocess.run([*COMMAND, *arguments.split()], capture_output=True, text=True, check=True).stdout


RECIPES = sorted(path.stem for path in (CONF / "experiment").glob("*.yaml"))
LARGE = "atari_apex_paper", "atari_r2d2_paper", "atari_gpu"  # their networks are for a GPU


@pytest.mark.parametrize("recipe", [pytest.param(name, marks=[pytest.mark.slow] * (name in LARGE)) for name in RECIPES])
def test_every_recipe_trains_at_reduced_capacity(recipe):
    reduced = ["replay.capacity=2000", "replay.learning_starts=200", "cluster.num_envs_per_env_runner=2"]
    reduced += ["cluster.num_env_runners=1", "algorithm.batch_size=2", "replay.samples_per_insert=0.5"]
    brief = ["stop.env_steps=300", "stop.time_s=null", "evaluation.episodes=1", "evaluation.max_episode_steps=5"]
    result = rlpipe.train([f"experiment={recipe}", "cluster=inline", "logger=none", *reduced, *brief], quiet=True)
    assert result.metrics["num_updates_lifetime"] > 0
    assert summary_of(result.run_dir)["status"] == "finished"


def test_eval_prints_json_alone_and_repeats_with_its_seed(command):
    run_dir = str(train().run_dir)
    first, again, other = (
        json.loads(command("eval", run_dir, "--episodes=40", f"--seed={s}", "--json")[1]) for s in "112"
    )
    assert len(first["returns"]) == 40
    assert first["mean"] == pytest.approx(sum(first["returns"]) / 40)
    assert first == again != other


def test_eval_on_atari_gives_the_human_normalised_score_and_the_protocol(command):
    run_dir = train("env=atari", "stop.env_steps=100", "replay.capacity=1000", "evaluation.max_episode_steps=5").run_dir
    _, out, _ = command("eval", str(run_dir))
    assert "mean return 0.00" in out
    assert "human-normalised score 58.6%" in out  # (0 + 20.7) / (14.6 + 20.7)
    assert "up to 30 no-ops, no sticky actions, minimal action set" in out
