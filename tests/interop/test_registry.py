"""Names given to Ray Tune's register_env."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tiny_envs
from ray.tune import register_env, registry
from running import PATIENCE_S, SMALL, train

from rlpipe.cli.commands.eval import main as evaluate
from rlpipe.interop.rllib.registry import adopt
from rlpipe.sources.gym import export_registration, import_registration
from rlpipe.sources.opening import open_source
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.lineup import SOLE

MODULE = """
from ray.tune import register_env
from tiny_envs import Corridor
register_env("my corridor", lambda config: Corridor(config["pay"] + config.worker_index))
"""


@pytest.fixture(autouse=True)
def _registries_restored(monkeypatch):
    monkeypatch.setattr(registry._global_registry, "_to_flush", {})
    monkeypatch.setattr("rlpipe.compat.ray_names._pickled_creators", {})
    monkeypatch.syspath_prepend(Path.cwd())
    Path("tuned_maze.py").write_text(MODULE)
    yield
    sys.modules.pop("tuned_maze", None)
    forget_adopted()


def forget_adopted():
    for name in [name for name in gymnasium.registry if name.startswith("register_env/")]:
        del gymnasium.registry[name]


def first_reward(config):
    source = open_source(config, 1)
    source.reset(0)
    return source.step({SOLE: np.ones(1, int)}).turns[0].reward[0]


def test_a_modules_name_gets_the_kwargs_and_travels_to_a_process_that_never_adopted_it():
    config = EnvConfig(kind="gym", id="tuned_maze:my corridor", kwargs={"pay": 7})
    adopt(config)
    exported = export_registration(config)
    forget_adopted()
    import_registration(exported)
    assert first_reward(config) == 7


def test_a_name_wins_over_the_id_that_its_creator_makes_and_the_newest_creator_counts():
    config = EnvConfig(kind="gym", id="CartPole-v1")
    for scale in (2, 3):
        wrap = gymnasium.wrappers.TransformReward
        register_env("CartPole-v1", lambda _, k=scale, wrap=wrap: wrap(gymnasium.make("CartPole-v1"), lambda r: k * r))
        adopt(config)
        assert first_reward(config) == scale


def test_a_name_outlives_the_ray_instance_of_an_earlier_run():
    register_env("later", lambda _: gymnasium.make("CartPole-v1"))
    adopt(EnvConfig(kind="gym", id="Acrobot-v1"))
    registry._global_registry._to_flush.clear()  # as ray.init does
    adopt(config := EnvConfig(kind="gym", id="later"))
    assert first_reward(config) == 1


@pytest.mark.slow
def test_a_scripts_name_reaches_ray_workers():
    settings = ["env=gym", "env.id=only here", "+env.kwargs.pay=7", "logger=none"]
    settings += ["algorithm.gamma=0.5", "algorithm.lr=1e-2", "stop.env_steps=4000"]
    Path("script.py").write_text(f"""
import rlpipe
from ray.tune import register_env
from tuned_maze import Corridor
register_env("only here", lambda config: Corridor(config["pay"]))
result = rlpipe.train({[*SMALL, *settings]}, quiet=True)
print(result.metrics["evaluation/episode_return_mean"])
""")
    shutil.copy(tiny_envs.__file__, "tiny_envs.py")
    assert subprocess.check_output([sys.executable, "script.py"], text=True, timeout=PATIENCE_S) == "21.0\n"


def test_eval_finds_a_modules_name(capsys):
    learning = ["algorithm.gamma=0.5", "algorithm.lr=1e-2", "stop.env_steps=4000"]
    result = train("env=gym", "env.id=tuned_maze:my corridor", "+env.kwargs.pay=7", *learning)
    forget_adopted()
    evaluate([str(result.run_dir), "--json"])
    assert json.loads(capsys.readouterr().out)["mean"] == 21
