"""The user's own algorithm, network and environment."""

import ast
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from running import COMMAND, PATIENCE_S, SMALL, rows_of, train

import rlpipe
from rlpipe.api.train import run
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare

EXAMPLES = Path(__file__).parents[2] / "examples"
MISSHAPEN = """
import torch, rlpipe
class Network(rlpipe.Network):
    size = 4
    def __init__(self, spec): super().__init__()
    def forward(self, obs): return obs["obs"][:, None]
class Algorithm(rlpipe.ApexDQN):
    def make_module(self):
        module = super().make_module()
        module.head.forward = lambda features: features[:, :5]
        return module
class Unfinished(rlpipe.OffPolicy): pass
"""


@pytest.mark.slow
def test_all_three_reach_every_ray_worker_from_a_users_yaml_and_load_again_elsewhere():
    shutil.copytree(EXAMPLES, "mine")
    command = [*COMMAND, "--config-dir", "conf", "experiment=mine", "logger=none", "run_dir=../run"]
    subprocess.run(command, cwd="mine", check=True, timeout=PATIENCE_S)
    assert rows_of("run")[-1]["learners/bonus"] < 0
    scored = subprocess.check_output([*COMMAND, "eval", "run", "--json"], timeout=PATIENCE_S)
    assert json.loads(scored)["mean"] == 1 - 4 * 0.125


@pytest.mark.parametrize(
    "settings", [["algorithm=ppo"], ["algorithm=r2d2"], ["algorithm=apex_dpg", "env=pendulum"]], ids=lambda s: s[0]
)
def test_the_network_serves_every_algorithm(settings, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    result = train(*settings, "network._target_=gated_network.Gated", "+network.kwargs.width=7", "stop.env_steps=400")
    assert result.metrics["num_updates_lifetime"] > 0
    assert rlpipe.load_policy(result.run_dir)._agent.module.encoder.size == 7


def test_an_algorithm_from_scratch_needs_four_methods():
    Path("conf/algorithm").mkdir(parents=True)
    Path("conf/algorithm/plain.yaml").write_text(
        "{_target_: plain.Plain, lr: 1e-2, gamma: 0, batch_size: 32, n_step: 1}"
    )
    Path("plain.py").write_text("""
import torch, rlpipe
class Plain(rlpipe.OffPolicy):
    def make_module(self):
        encoder = rlpipe.make_network(self.spec, self.network)
        return torch.nn.Sequential(encoder, torch.nn.Linear(encoder.size, self.spec.actions.n))
    def decide(self, module, inputs):
        value, action = module(inputs.obs).max(-1)
        return rlpipe.Decision(action, value, inputs.state)
    def explore(self, decision, rank, rng):
        return rng.integers(2, size=len(rank)), {}
    def loss(self, module, target, batch, weights):
        return rlpipe.Loss((module(batch.obs).gather(1, batch.action[:, None])[:, 0] - batch.reward).square().mean())
""")
    overrides = [*SMALL, "algorithm=plain", "env=gym", "env.id=tiny_envs:Corridor-v0", "cluster=inline", "logger=none"]
    policy = rlpipe.load_policy(run(prepare(*compose(overrides, "conf"), print), quiet=True).run_dir)
    assert (policy.act(10), policy.last_value) == (6, pytest.approx(1, abs=0.05))


def test_an_environment_needs_no_registration(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    limit = "env.wrappers=[{_target_:gymnasium.wrappers.TimeLimit,max_episode_steps:3}]"
    result = train("env=gym", "env._target_=walk.Walk", limit, "stop.env_steps=100")
    assert result.metrics["env_runners/episode_len_mean"] == 3


def test_r2d2_with_the_auxiliary_loss_learns_recorded_from_its_own_column(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    own = ["algorithm._target_=steady_r2d2.SteadyR2D2", "+algorithm.steadiness=[[0,0.05],[1e5,0]]"]
    corridor = ["env=gym", "env.id=tiny_envs:Corridor-v0", "algorithm.sequence_length=4", "algorithm.lr=3e-3"]
    last = train("algorithm=r2d2", *own, *corridor, "stop.env_steps=4000").metrics
    assert last["evaluation/episode_return_mean"] == 3 and last["learners/drift"] > 0
    assert last["schedules/steadiness"] == pytest.approx(0.048, abs=1e-4) and not capsys.readouterr().err


@pytest.mark.parametrize("name", ["munchausen", "steady_r2d2"])
def test_an_example_algorithm_is_short_and_uses_public_names_alone(name):
    source = (EXAMPLES / f"{name}.py").read_text()
    nodes = list(ast.walk(ast.parse(source)))
    used = {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "rlpipe"}
    assert len(source.splitlines()) < 80 and used and used <= set(rlpipe.__all__)
    assert "from rlpipe" not in source and "import rlpipe." not in source


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm=apex_dpg", "needs Box actions with finite bounds, and this environment's are discrete"),
        ("algorithm=apex_dpg env=gym env.id=tiny_envs:Aim-v0 +env.kwargs.high=inf", "continuous and unbounded"),
        ("algorithm=ppo replay=prioritized", "on-policy, and cannot learn from a replay"),
        ("algorithm=r2d2 replay=none", "R2D2 learns from a replay"),
        ("algorithm._target_=nowhere.Mine", "algorithm._target_=nowhere.Mine does not import"),
        ("network._target_=misshapen.Typo", "network._target_=misshapen.Typo does not import"),
        ("network._target_=torch.nn.Linear", "not a subclass of rlpipe.Network"),
        ("env.wrappers=[nowhere.Mine]", "env.wrappers=nowhere.Mine does not import"),
        (
            "network._target_=misshapen.Network",
            r"returned torch.float32 \[3, 1, 4\].*\nExpected torch.float32 \[3, 4\]",
        ),
        ("algorithm._target_=misshapen.Algorithm", r"q of shape \[3, 5\].*\nExpected \[3, 2\]"),
        ("algorithm._target_=misshapen.Unfinished", "lacks decide, explore"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_before_training(overrides, message):
    Path("misshapen.py").write_text(MISSHAPEN)
    with pytest.raises(rlpipe.ConfigError, match=message):
        train(*overrides.split())
    assert not Path("outputs").exists()
