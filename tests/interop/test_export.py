"""Both exports act as load_policy does."""

import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import tree
from builders import AnySpaces
from gymnasium import spaces
from ray.rllib.core.rl_module import RLModule

import rlpipe
from rlpipe.algorithms.base import make_algorithm
from rlpipe.algorithms.modules import get_weights, make_module
from rlpipe.cli.commands.export import main as export
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.spec.reports import Counters, Snapshot
from rlpipe.store.checkpoints import CheckpointWriter

OLD_RUN = Path(__file__).parents[1] / "data/format-1/r2d2"
VECTOR, IMAGE = spaces.Box(-3, 5, (4,)), spaces.Box(0, 255, (3, 12, 14), np.uint8)
NESTED = spaces.Dict(at=spaces.Tuple([spaces.Discrete(4, start=10), VECTOR]), flags=spaces.MultiBinary(3), seen=IMAGE)
CHOICE, CHOICES = spaces.Discrete(5, start=-2), spaces.MultiDiscrete([2, 3], start=[1, 5])
FORCES = spaces.Box(np.float32([[0], [-8]]), np.float32([[1], [-2]]))
UNBOUNDED = spaces.Box(np.float32([-np.inf, 0]), np.float32([np.inf, np.inf]))
EXTRA_FILTERS = "network.pooled_filters=[3,3,2]", "network.keypoints=[2,3,2]"

CASES = {
    "r2d2": (NESTED, CHOICES, ["algorithm=r2d2", "algorithm.clip_rewards=true"]),
    "apex_dpg": (VECTOR, FORCES, ["algorithm=apex_dpg"]),
    "sac": (VECTOR, FORCES, ["algorithm=sac"]),
    "apex_dqn": (IMAGE, CHOICE, ["network.subtract_background=true", *EXTRA_FILTERS]),
    "halved": (IMAGE, CHOICE, ["network.halve_images=true"]),
    "stack": (spaces.Box(0, 255, (2, 3, 12, 14), np.uint8), CHOICE, []),
    "float64": (spaces.Box(1e9, 1e9 + 1, (3,), np.float64), CHOICE, []),
    "gru": (VECTOR, CHOICE, ["algorithm=r2d2", "algorithm.core=gru"]),
    "ppo": (VECTOR, UNBOUNDED, ["algorithm=ppo"]),
    "impala": (VECTOR, FORCES, ["algorithm=impala", "algorithm.core=lru"]),
    "agent57": (VECTOR, CHOICE, ["algorithm=agent57"]),
    "a2c": (NESTED, CHOICE, ["algorithm=a2c"]),
    "rllib_dqn": (IMAGE, CHOICES, ["algorithm=rllib_dqn"]),
    "rllib_ppo": (NESTED, FORCES, ["algorithm=rllib_ppo"]),
    "rllib_impala": (VECTOR, CHOICE, ["algorithm=rllib_impala"]),
    "rllib_sac": (VECTOR, FORCES, ["algorithm=rllib_sac"]),
}
STEPS, EPISODES = 6, 2


def saved_run(monkeypatch, observations, actions, overrides):
    """A run folder whose weights are random and large, so that every input moves the action."""
    env = type("Spaces", (AnySpaces,), {"__init__": lambda self: AnySpaces.__init__(self, observations, actions)})
    monkeypatch.setitem(gymnasium.registry, "Spaces-v0", gymnasium.envs.registration.EnvSpec("Spaces-v0", env))
    settings = ["env=gym", "env.id=Spaces-v0", "cluster=inline", "network.hidden=[16]", "run_dir=run", *overrides]
    job = prepare(*compose(settings), print)
    module = make_module(make_algorithm(job.config.algorithm, job.spec, job.config.network))
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5, generator=torch.Generator().manual_seed(0))
    if hasattr(module, "returns"):
        module.returns.count.fill_(1)  # as after a first round
    Path("run").mkdir()
    CheckpointWriter(job).save_best(Snapshot(Counters(), get_weights(module)))


def episodes(observations):
    """Observations and rewards as [B, T, ...], and what load_policy makes of them."""
    observations.seed(0)
    policy, rewards = rlpipe.load_policy("run"), np.random.default_rng(0).normal(0, 2, (EPISODES, STEPS))
    seen, actions, values = [[observations.sample() for _ in range(STEPS)] for _ in range(EPISODES)], [], []
    for episode, paid in zip(seen, rewards, strict=True):
        policy.reset()
        steps = [(policy.act(obs, reward), policy.last_value) for obs, reward in zip(episode, paid, strict=True)]
        actions.append([action for action, _ in steps])
        values.append([value for _, value in steps])
    assert len(np.unique(values)) == EPISODES * STEPS
    return stack([stack(episode) for episode in seen]), rewards.astype(np.float32), np.array(actions), np.array(values)


def stack(nests):
    return tree.map_structure(lambda *leaves: np.stack(leaves), *nests)


def assert_alike(actions, values, expected_actions, expected_values, tolerance=1e-4):
    assert (actions.shape, actions.dtype.kind) == (expected_actions.shape, expected_actions.dtype.kind)
    np.testing.assert_allclose(actions, expected_actions, atol=1e-4)
    np.testing.assert_allclose(values, expected_values, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_rllib_loads_a_module_that_acts_as_load_policy_does(case, monkeypatch):
    observations, action_space, overrides = CASES[case]
    saved_run(monkeypatch, observations, action_space, overrides)
    export(["run", "--format", "rllib", "--out", "out/module"])
    obs, rewards, *expected = episodes(observations)
    shutil.rmtree("run")
    module = RLModule.from_checkpoint(Path("out/module").absolute())
    assert module.action_space == action_space
    assert tree.map_structure(np.shape, module.observation_space.sample()) == tree.map_structure(
        np.shape, observations.sample()
    )
    assert module.is_stateful() == any(word in " ".join(overrides) for word in ("r2d2", "agent57", "core="))
    if module.is_stateful():
        state, halves = stack([module.get_initial_state()] * EPISODES), []
        for half in (slice(0, 1), slice(1, None)):
            part = tree.map_structure(lambda x, half=half: torch.tensor(x[:, half]), (obs, rewards))
            halves.append(module.forward_inference({"obs": part[0], "prev_rewards": part[1], "state_in": state}))
            state = halves[-1]["state_out"]
        found = [torch.cat([half[key] for half in halves], 1) for key in ("actions", "vf_preds")]
    else:
        out = module.forward_inference({"obs": tree.map_structure(lambda x: torch.tensor(x).flatten(0, 1), obs)})
        found = [out[key].unflatten(0, (EPISODES, STEPS)) for key in ("actions", "vf_preds")]
    assert_alike(*(x.numpy() for x in found), *expected)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case == "r2d2" else pytest.mark.slow) for case in CASES]
)
def test_onnxruntime_acts_as_load_policy_does(case, monkeypatch, capfd):
    onnxruntime = pytest.importorskip("onnxruntime")
    observations, action_space, overrides = CASES[case]
    saved_run(monkeypatch, observations, action_space, overrides)
    export(["run", "--format", "onnx", "--out", "policy.onnx"])
    out, err = capfd.readouterr()
    assert (len(out.splitlines()), err, sorted(path.name for path in Path().iterdir())) == (
        1,
        "",
        ["policy.onnx", "run"],
    )
    obs, rewards, *expected = episodes(observations)
    session = onnxruntime.InferenceSession("policy.onnx")
    parts = {"obs": obs}
    if observations is NESTED:
        parts = {"obs/at/0": obs["at"][0], "obs/at/1": obs["at"][1], "obs/seen": obs["seen"]}
        parts["obs/flags"] = obs["flags"].astype(np.uint8)
    sizes = {given.name: given.shape[-1] for given in session.get_inputs()}
    state, rows = [np.zeros((EPISODES, sizes["state"]), np.float32)] if "state" in sizes else [], []
    for t in range(STEPS):
        memory = {"state": state[0], "reward": rewards[:, t]} if state else {}
        action, value, *state = session.run(None, {name: x[:, t] for name, x in parts.items()} | memory)
        rows.append((action, value))
    # Halving bytes rounds, and not every runtime rounds alike.
    assert_alike(*(x.swapaxes(0, 1) for x in stack(rows)), *expected, tolerance=0.02 if case == "halved" else 1e-4)


def test_an_export_replaces_an_earlier_one_and_nothing_else(monkeypatch):
    def run(kind, out, run_dir=OLD_RUN):
        export([str(run_dir), "--format", kind, "--out", out])

    run("rllib", "module")
    run("rllib", "module")
    Path("module/notes.txt").touch()
    for arguments, message in [
        (("rllib", "module"), "holds something else"),
        (("rllib", "module/notes.txt"), "holds something else"),
        (("onnx", "module"), "is a folder"),
        (("onnx", "module/notes.txt/policy.onnx"), "cannot write to"),
        (("onnx", "policy.onnx", "nowhere"), "holds no checkpoint"),
        (("keras", "policy"), "invalid choice"),
    ]:
        with pytest.raises(rlpipe.ConfigError, match=message):
            run(*arguments)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(rlpipe.ConfigError, match="`onnx` extra"):
        run("onnx", "policy.onnx")
    assert [path.name for path in Path().iterdir()] == ["module"]


MASKED = spaces.Dict(action_mask=spaces.MultiBinary(5), at=VECTOR)
MIXED = spaces.Dict(arm=spaces.Tuple([FORCES, spaces.Discrete(2, start=4)]), gear=spaces.Discrete(3))


@pytest.mark.parametrize(
    ("actions", "algorithm", "form"),
    [
        (MIXED, "ppo", "onnx"),
        (MIXED, "ppo", "rllib"),
        (CHOICE, "apex_dqn", "rllib"),
        pytest.param(CHOICES, "apex_dqn", "onnx", marks=pytest.mark.slow),
    ],
)
def test_an_export_obeys_the_mask_and_gives_each_leaf_of_the_action(actions, algorithm, form, monkeypatch):
    monkeypatch.setattr(MASKED["action_mask"], "sample", lambda: np.ones(5, np.int8))
    saved_run(monkeypatch, MASKED, actions, [f"algorithm={algorithm}"])
    export(["run", "--format", form, "--out", "out"])
    masks = np.uint8([[1, 0, 0, 0, 1], [0, 1, 1, 0, 0], [0, 1, 0, 1, 0], [1, 0, 1, 1, 0]])
    obs = {"action_mask": masks, "at": np.ones((4, 4), np.float32)}
    expected = rlpipe.load_policy("run").act(obs)
    if form == "rllib":
        module = RLModule.from_checkpoint(Path("out").absolute())
        found = module.forward_inference({"obs": obs})["actions"]
        assert module.action_space == actions
    else:
        names = ["action/arm/0", "action/arm/1", "action/gear"] if actions is MIXED else ["action"]
        found = (
            pytest.importorskip("onnxruntime")
            .InferenceSession("out")
            .run(names, {f"obs/{key}": x for key, x in obs.items()})
        )
    for ours, theirs in zip(tree.flatten(expected), tree.flatten(found), strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-4)
    if actions is MIXED:
        assert (expected["arm"][1].tolist(), expected["gear"][:3].tolist()) == ([4, 5, 5, 4], [2, 0, 1])
    elif actions is CHOICE:
        assert masks[range(4), expected + 2].all()


def exported_actions(form, obs, *flags):
    """The leaves of the action."""
    export(["run", "--format", form, "--out", form, *flags])
    if form == "rllib":
        out = RLModule.from_checkpoint(Path(form).absolute()).forward_inference({"obs": obs})
        return [leaf.numpy() for leaf in tree.flatten(out["actions"])]
    session = pytest.importorskip("onnxruntime").InferenceSession(form)
    names = sorted(output.name for output in session.get_outputs() if output.name != "value")
    return session.run(names, {f"obs/{key}": x for key, x in obs.items()} if isinstance(obs, dict) else {"obs": obs})


DRAWING = {
    "ppo": (MASKED, MIXED, ["algorithm=ppo", "evaluation.stochastic=true"]),
    "a2c": (VECTOR, CHOICE, ["algorithm=a2c", "evaluation.stochastic=true"]),
    "sac": (VECTOR, FORCES, ["algorithm=sac", "evaluation.stochastic=true"]),
    "apex_dqn": (MASKED, CHOICE, ["evaluation.epsilon=0.4"]),
    "apex_dpg": (VECTOR, FORCES, ["algorithm=apex_dpg", "evaluation.epsilon=0.4"]),
}


@pytest.mark.parametrize("form", ["rllib", pytest.param("onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", DRAWING)
def test_a_policy_and_its_exports_act_as_the_run_was_evaluated(case, form, monkeypatch):
    monkeypatch.setattr(MASKED["action_mask"], "sample", lambda: np.ones(5, np.int8))
    saved_run(monkeypatch, *DRAWING[case])
    obs = np.ones((20_000, 4), np.float32)
    if DRAWING[case][0] is MASKED:
        obs = {"action_mask": np.tile(np.uint8([1, 1, 0, 1, 1]), (len(obs), 1)), "at": obs}
    policy = rlpipe.load_policy("run")
    drawn, greedy = tree.flatten(policy.act(obs)), tree.flatten(policy.act(obs, stochastic=False))
    assert max(leaf.std(0).max() for leaf in drawn) > 0.1 and max(np.ptp(leaf, 0).max() for leaf in greedy) < 1e-4
    for ours, theirs in zip(drawn, exported_actions(form, obs), strict=True):
        np.testing.assert_allclose([theirs.mean(0), theirs.std(0)], [ours.mean(0), ours.std(0)], atol=0.08)
        assert ours.dtype.kind == "f" or set(np.unique(theirs)) == set(np.unique(ours))
    for ours, theirs in zip(greedy, exported_actions(form, obs, "--no-stochastic"), strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-4)


def test_a_draw_that_no_export_can_hold_is_refused(monkeypatch):
    saved_run(monkeypatch, *DRAWING["a2c"])

    class Uniform(rlpipe.A2C):
        def sample(self, decision, rng):
            return rng.integers(2, size=len(decision.action))

    with pytest.raises(rlpipe.ConfigError, match="--no-stochastic"):
        rlpipe.export_onnx("run", "policy.onnx", algorithm=Uniform)


@pytest.mark.parametrize("algorithm", [["algorithm=r2d2"], ["algorithm=ppo", "algorithm.core=gru"]])
def test_a_policy_that_reads_the_reward_refuses_to_go_on_without_it(algorithm, monkeypatch):
    saved_run(monkeypatch, VECTOR, CHOICE, algorithm)
    policy, obs = rlpipe.load_policy("run"), np.ones((2, 4), np.float32)
    first = policy.act(obs), policy.last_value
    policy.reset(np.array([True, False]))
    with pytest.raises(ValueError, match=r"reward=(?s:.*)algorithm.feed_reward=false"):
        policy.act(obs)
    policy.reset(np.array([False, True]))
    np.testing.assert_array_equal((policy.act(obs), policy.last_value), first)

    export(["run", "--format", "rllib", "--out", "out"])
    module = RLModule.from_checkpoint(Path("out").absolute())
    batch = {"obs": obs[:, None], "state_in": stack([module.get_initial_state()] * 2)}
    with pytest.raises(ValueError, match=r"prev_rewards(?s:.*)algorithm.feed_reward=false"):
        module.forward_inference(batch | {"state_in": module.forward_inference(batch)["state_out"]})

    shutil.rmtree("run")
    saved_run(monkeypatch, VECTOR, CHOICE, [*algorithm, "algorithm.feed_reward=false"])
    policy = rlpipe.load_policy("run")
    assert [policy.act(obs).shape for _ in range(2)] == [(2,), (2,)]
