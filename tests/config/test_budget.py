"""The default warm-up, exploration schedule and evaluations follow a short run's budget."""

from pathlib import Path

import pytest
import yaml
from running import rows_of

import rlpipe
from rlpipe.config.budget import follow_budget
from rlpipe.config.compose import compose
from rlpipe.config.from_python import compose_from_python
from rlpipe.config.preflight import prepare
from rlpipe.config.resume import resumed_job
from rlpipe.spec.config import ReplayConfig, StopConfig
from rlpipe.store.history import settings_of

GYM = ["env=gym", "env.id=CartPole-v1", "cluster=inline", "logger=none"]
USUAL = (2000, 25_000, [[0, 1], [100_000, 0.4]])
FILES = {}


def lengths(values):
    evaluation = values["evaluation"]
    return values["replay"]["learning_starts"], evaluation["every_env_steps"], values["algorithm"]["epsilon_base"]


@pytest.fixture(scope="module")
def config():
    return prepare(*compose(GYM), print).config


def followed(config, values, choices):
    replay = ReplayConfig(**values["replay"] | {"capacity": 10**6, "hindsight": False})
    evaluation = config.evaluation.model_copy(update=values["evaluation"])
    before = config.model_copy(
        update={"stop": StopConfig(**values["stop"]), "replay": replay, "evaluation": evaluation}
    )
    follow_budget(values, before, choices)
    return lengths(values)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("stop.env_steps=null", USUAL),
        ("env=minatar stop.env_steps=1e6", (5000, 500_000, 0.4)),
        ("stop.env_steps=100_000", (2000, 10_000, [[0, 1], [20_000, 0.4]])),
        ("stop.env_steps=15_000", (1500, 2500, [[0, 1], [3000, 0.4]])),
        ("stop.env_steps=300", USUAL),
        (
            "stop.env_steps=15_000 replay.learning_starts=2000 evaluation={every_env_steps:25000}",
            (*USUAL[:2], [[0, 1], [3000, 0.4]]),
        ),
        ("stop.env_steps=15_000 algorithm.epsilon_base=[[0,1],[1e5,0.4]] replay=uniform", (1500, 2500, USUAL[2])),
        ("env=atari experiment=atari_cpu stop.env_steps=40_000", (5000, 150_000, 0.4)),
    ],
)
def test_only_defaults_shrink_and_only_under_a_short_budget(config, overrides, expected):
    env = [] if "env=" in overrides else GYM
    assert followed(config, *compose([*env, *overrides.split()], files=FILES)) == expected


def test_values_from_a_users_files_and_from_python_stay(config):
    Path("mine/replay").mkdir(parents=True)
    Path("mine/replay/own.yaml").write_text("defaults: [prioritized, _self_]\nlearning_starts: 2000\n")
    assert followed(config, *compose([*GYM, "replay=own", "stop.env_steps=15000"], "mine"))[:2] == (2000, 2500)
    from_python = compose_from_python({"stop.env_steps": 15_000, "evaluation": {"every_env_steps": 10_000}}, {})
    assert followed(config, *from_python)[:2] == (1500, 10_000)


def test_a_short_run_trains_and_records_its_values_and_a_resume_spaces_its_evaluations_out():
    small = ["network.hidden=[8]", "evaluation.episodes=1", "replay.samples_per_insert=0.5", "cluster.cpu_graphs=false"]
    rlpipe.train([*GYM, *small, "stop.env_steps=5000", "run_dir=run"], quiet=True)
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    assert lengths(saved) == (500, 2500, [[0, 1], [2000, 0.4]])
    assert [row["updates"] > 0 for row in rows_of("run", "evaluations")] == [True, True]

    def resumed(*overrides):
        return resumed_job("run", overrides).config.plain()

    longer = resumed("stop.env_steps=100_000")
    assert lengths(longer) == (500, 10_000, [[0, 1], [2000, 0.4]])
    assert settings_of(longer) == settings_of(saved) | {"stop.env_steps": 100_000}
    assert lengths(resumed("stop.env_steps=null"))[1] == 25_000
    assert lengths(resumed("stop.env_steps=1e6", "evaluation.every_env_steps=2500"))[1] == 2500
