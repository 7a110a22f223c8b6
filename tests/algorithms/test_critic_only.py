"""What only critics read changes the value and never the action: in training, in a saved policy and in the exports."""

import copy
import math

import numpy as np
import pytest
import torch
from builders import DPG, PPO, SAC, make_experiment, network_config
from torch import nn

import rlpipe
from rlpipe.acting.agent import Agent
from rlpipe.algorithms.base import make_algorithm
from rlpipe.algorithms.modules import get_weights, make_module
from rlpipe.interop.onnx_file import write_onnx
from rlpipe.learning.checks import check_training
from rlpipe.learning.scales import Scales
from rlpipe.networks.scaling import scalers_in
from rlpipe.replay.rollouts import Steps
from rlpipe.runtime.policy import Policy, policy_of
from rlpipe.spec.actions import BoxActions, DiscreteActions, FactoredActions, Leaf
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.group import Group
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.reports import Counters, Snapshot
from rlpipe.spec.spaces import MASK, STATE, EnvSpec, ObsPart
from rlpipe.store.checkpoints import Checkpoint


def key(name, shape, kind="vector", dtype="float32", **more):
    return ObsPart(name=f"obs/{name}", path=(name,), kind=kind, source_shape=shape, dtype=dtype, **more)


SEEN, SECRET = key("seen", (3,)), key("secret", (2,), critic_only=True)
ROOM = key("room", (), "discrete", "int64", sizes=(4,), shift=(10,), critic_only=True)
CAMERA = key("camera", (8, 8, 1), "image", "uint8", shift=(127.5,), scale=(1 / 127.5,))
MAP = key("map", (8, 8, 1), "image", "uint8", shift=(127.5,), scale=(1 / 127.5,), critic_only=True)
GLOBAL = ObsPart(name=STATE, kind="vector", source_shape=(5,), dtype="float32", critic_only=True)
CHOICE = DiscreteActions(sizes=(5,), starts=(0,))
FORCES = BoxActions(low=(-1, -1), high=(1, 1), shape=(2,), dtype="float32")
A2C, IMPALA = PPO | {"_target_": "rlpipe.algorithms.ppo.A2C"}, PPO | {"_target_": "rlpipe.algorithms.impala.IMPALA"}
CORE, OWN = {"core": "gru", "core_size": 8}, {"_target_": f"{__name__}.Everything"}

CASES = {
    "ppo": (PPO, (SECRET, SEEN, ROOM), CHOICE, {}),
    "a2c-state": (A2C, (SEEN, GLOBAL), FORCES, {}),
    "impala-core": (IMPALA | CORE, (SECRET, SEEN), FORCES, {}),
    "ppo-core-images": (PPO | CORE, (CAMERA, SECRET), CHOICE, {}),
    "ppo-images-for-the-critic": (PPO, (MAP, SEEN), CHOICE, {"encoder": "small_cnn", "hidden": None}),
    "ppo-own": (PPO, (SECRET, SEEN), CHOICE, OWN),
    "ppo-own-state": (PPO | CORE, (SECRET, SEEN, GLOBAL), CHOICE, OWN),
    "sac": (SAC, (SECRET, SEEN, ROOM), FORCES, {}),
    "sac-own": (SAC, (SECRET, SEEN), FORCES, OWN),
    "dpg-images": (DPG | {"twin_q": True}, (CAMERA, MAP), FORCES, {}),
}
COUNT = 16


class Everything(rlpipe.Network):
    """Reads whatever it is given."""

    def __init__(self, spec):
        super().__init__()
        assert STATE not in [part.name for part in spec.parts]
        self.layer, self.size = nn.Linear(sum(math.prod(part.shape) for part in spec.parts), 8), 8

    def forward(self, obs):
        return self.layer(torch.cat([x.flatten(1).float() for x in obs.values()], 1)).tanh()


def built(settings, parts, actions, network):
    """With large random weights, so that every input moves the outputs."""
    spec, network = EnvSpec(parts=parts, actions=actions), network_config(normalize=True, **network)
    algorithm = make_algorithm(settings, spec, network)
    module, generator = make_module(algorithm), torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1, generator=generator)
    if hasattr(module, "returns"):
        module.returns.update(torch.tensor([-1.0, 1]), Group())
    return algorithm, module


def draw(parts, seed):  # name -> [COUNT, *source_shape]
    rng = np.random.default_rng(seed)
    bounds = {"vector": (-2, 2), "discrete": (10, 14), "image": (0, 256)}
    return {p.name: rng.uniform(*bounds[p.kind], (COUNT, *p.source_shape)).astype(p.dtype) for p in parts}


def as_dict(drawn):
    return {name.removeprefix("obs/"): x for name, x in drawn.items() if name != STATE}


def saved(case, **evaluation):
    settings, _, _, network = CASES[case]
    algorithm, module = built(*CASES[case])
    config = make_experiment(algorithm=settings, network={"normalize": True, **network}, evaluation=evaluation)
    return Checkpoint(config.plain(), {SOLE: algorithm.spec}, Snapshot(Counters(), get_weights(module)))


@pytest.mark.parametrize("case", CASES)
def test_a_critics_part_changes_the_value_and_nothing_of_the_policy(case, capsys):
    algorithm, module = built(*CASES[case])
    parts = algorithm.spec.parts

    def decided(changed, module=module):
        drawn, agent = draw(parts, 0) | draw(changed, 1), Agent(algorithm, COUNT, module=module)
        agent.decide(obs := {part.name: part.arrange(drawn[part.name]) for part in parts})
        decision = agent.decide(obs)
        distribution = [x for name, x in decision.extras.items() if name != "features"]
        policy = [decision.action, decision.state.numpy(), *distribution]
        return np.concatenate([x.reshape(COUNT, -1) for x in policy], 1), decision.value

    assert algorithm.has_critic
    check_training(algorithm, module)
    assert "does not depend" not in capsys.readouterr().err
    policy, value = decided([])
    for part in parts:
        changed_policy, changed_value = decided([part])
        assert np.array_equal(policy, changed_policy) == part.critic_only
        assert (value != changed_value).mean() > 0.5
    twin = copy.deepcopy(module)  # as a target network is made
    for parameter in module.parameters():
        parameter.zero_()
    np.testing.assert_array_equal(decided([], twin)[0], policy)


@pytest.mark.parametrize("case", ["ppo-own-state", "sac"])
def test_every_scaler_of_a_critics_part_is_fitted(case):
    algorithm, module = built(*CASES[case])
    scales = Scales(algorithm, [module], Group())
    assert not scales.warnings
    assert sorted(id(x) for each in scales._readings.values() for x in each._scalers) == sorted(
        map(id, scalers_in(module))
    )
    assert set(scales._readings) == {part.name for part in algorithm.spec.parts if part.kind == "vector"}


@pytest.mark.parametrize("case", CASES)
def test_a_saved_policy_acts_without_those_parts_and_then_has_no_value(case):
    algorithm, module = built(*CASES[case])
    spec, policy = algorithm.spec, Policy(algorithm, get_weights(module))
    drawn = draw(spec.parts, 0)
    decision = Agent(algorithm, COUNT, module=module).decide({p.name: p.arrange(drawn[p.name]) for p in spec.parts})
    expected = spec.actions.decode(decision.action)
    np.testing.assert_array_equal(policy.act(as_dict(drawn)), expected)
    if GLOBAL in spec.parts:
        assert policy.last_value is None
    else:
        np.testing.assert_array_equal(policy.last_value, decision.value)
    seen = as_dict({part.name: drawn[part.name] for part in spec.for_actor().parts})
    for placeholders in ({}, dict.fromkeys(as_dict(drawn)), dict.fromkeys(as_dict(drawn), np.full(COUNT, -1))):
        policy.reset()
        np.testing.assert_array_equal(policy.act(placeholders | seen), expected)
        assert policy.last_value is None
    policy.reset()
    np.testing.assert_allclose(policy.act({name: x[3] for name, x in seen.items()}), expected[3], atol=1e-5)


def test_a_placeholder_outside_a_discrete_space_gives_no_value():
    policy, obs = policy_of(saved("ppo")), {"seen": np.zeros(3), "secret": np.zeros(2)}
    actions, values = zip(*[(policy.act(obs | {"room": room}), policy.last_value) for room in (9, 13, 14)], strict=True)
    assert len(set(actions)) == 1 and [value is None for value in values] == [True, False, True]


def two_steps(checkpoint):
    """The actor's inputs at two steps, and what the policy does there when it is given all parts."""
    policy, steps = policy_of(checkpoint), [draw(checkpoint.spec.parts, seed) for seed in (0, 1)]
    seen = [{part.name: step[part.name] for part in checkpoint.spec.for_actor().parts} for step in steps]
    return zip(seen, [policy.act(as_dict(step), 1.0) for step in steps], strict=True)


@pytest.mark.parametrize(
    "case", [case if case == "sac" else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_an_onnx_file_has_no_input_output_or_weight_of_the_critic(case, tmp_path):
    import onnx
    import onnxruntime

    write_onnx(checkpoint := saved(case), path := tmp_path / "policy.onnx")
    session, is_recurrent = onnxruntime.InferenceSession(path), "core" in CASES[case][0]
    inputs = {x.name: x.shape for x in session.get_inputs()}
    assert list(inputs) == [p.name for p in checkpoint.spec.for_actor().parts] + ["state", "reward"] * is_recurrent
    assert [x.name for x in session.get_outputs()] == ["action"] + ["next_state"] * is_recurrent
    weights = " ".join(x.name for x in onnx.load(path).graph.initializer)
    assert "module.policy" in weights and "module.value" not in weights and "module.critic" not in weights
    state = [np.zeros((COUNT, inputs["state"][1]), np.float32)] if is_recurrent else []
    for seen, expected in two_steps(checkpoint):
        memory = {"state": state[0], "reward": np.ones(COUNT, np.float32)} if is_recurrent else {}
        action, *state = session.run(None, seen | memory)
        np.testing.assert_allclose(action, expected, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_an_rllib_module_needs_no_part_of_the_critic_and_gives_no_value(case, tmp_path):
    from ray.rllib.core.rl_module import RLModule

    from rlpipe.interop.rl_module import write_rl_module

    write_rl_module(checkpoint := saved(case), tmp_path / "module")
    module = RLModule.from_checkpoint(tmp_path / "module")
    assert list(module.observation_space) == [part.path[0] for part in checkpoint.spec.for_actor().parts]
    state = {name: torch.tensor(x).expand(COUNT, -1) for name, x in module.get_initial_state().items()}
    for seen, expected in two_steps(checkpoint):
        memory = {"state_in": state, "prev_rewards": torch.ones(COUNT, 1)} if state else {}
        for ignored in ({}, draw(checkpoint.spec.critic_only_parts, 2)):
            obs = {name: torch.tensor(x[:, None] if state else x) for name, x in as_dict(seen | ignored).items()}
            out = module.forward_inference({"obs": obs, **memory})
            assert "vf_preds" not in out
            np.testing.assert_allclose(out["actions"].reshape(expected.shape), expected, atol=1e-4)
        state = out.get("state_out")


class Peeking(rlpipe.PPO):
    def make_module(self):
        module = super().make_module()
        module.encoder = rlpipe.make_network(self.spec, self.network, critic=True)
        nn.init.zeros_(module.policy.weight)
        return module


class Blind(rlpipe.PPO):
    def make_module(self):
        module = super().make_module()
        module.value_encoder = rlpipe.make_network(self.spec, self.network)
        return module


def checked(name, part):
    spec = EnvSpec(parts=(SEEN, part), actions=CHOICE)
    algorithm = make_algorithm(PPO | {"_target_": f"{__name__}.{name}"}, spec, network_config())
    check_training(algorithm, make_module(algorithm))


@pytest.mark.parametrize(("part", "cure"), [(SECRET, "network.critic_only"), (GLOBAL, "env.global_state=false")])
def test_an_actor_that_reads_a_critics_part_is_refused(part, cure):
    with pytest.raises(ConfigError, match=f"Peeking's actions depend on .*\n.*{cure}"):
        checked("Peeking", part)


def test_a_critic_that_ignores_its_part_gets_a_warning(capsys):
    checked("Blind", SECRET)
    assert "Blind's value does not depend on obs/secret" in " ".join(capsys.readouterr().err.split())


def test_ppo_learns_the_value_of_a_secret_and_the_action_for_a_cue():
    """An episode is one step. It pays 1 for the action that the cue names, and 4 more if the secret is set."""
    spec = EnvSpec(
        parts=(key("cue", (1,)), key("secret", (1,), critic_only=True)),
        actions=DiscreteActions(sizes=(2,), starts=(0,)),
    )
    algorithm = make_algorithm(PPO | {"lr": 1e-2, "entropy_coeff": 0.0}, spec, network_config())
    module, rng = make_module(algorithm), np.random.default_rng(0)
    optimizer, agent = torch.optim.Adam(module.parameters(), 1e-2), Agent(algorithm, 256)
    for _ in range(60):
        agent.module.load_state_dict(module.state_dict())
        cue, secret = rng.integers(2, size=(2, 256, 1)).astype(np.float32)
        obs = {"obs/cue": cue, "obs/secret": secret}
        action, notes = algorithm.explore(agent.decide(obs), np.ones(256), rng)
        rows = notes | {"reward": (action == cue[:, 0]) + 4 * secret[:, 0], "terminated": np.ones(256, bool)}
        rows = {name: torch.tensor(x[None]) for name, x in (rows | {"final": np.zeros(256, bool)}).items()}
        notes = {name: x[0] for name, x in algorithm.annotate(rows, torch.zeros(256)).items()}
        batch = Steps({name: torch.tensor(x) for name, x in obs.items()}, torch.tensor(action), notes)
        algorithm.begin_round(module, batch, Group())
        for _ in range(4):
            optimizer.zero_grad()
            algorithm.loss(module, module, batch, torch.ones(256)).total.backward()
            optimizer.step()
    policy, cue = Policy(algorithm, get_weights(module)), np.float32([[0], [1], [0], [1]])
    assert policy.act({"cue": cue}).tolist() == [0, 1, 0, 1]
    policy.act({"cue": cue, "secret": np.float32([[0], [0], [1], [1]])})
    assert policy.last_value == pytest.approx([1, 1, 5, 5], abs=0.1)


@pytest.mark.parametrize("trained_with_mask", [True, False])
def test_a_saved_policy_takes_a_mask_by_choice_or_by_key(trained_with_mask):
    leaves = tuple(Leaf(path=(name,), shape=(), dtype="int64") for name in ("move", "fire"))
    mask = ObsPart(name=MASK, kind="vector", source_shape=(5,), dtype="uint8")
    spec = EnvSpec(
        parts=(SEEN, *[mask] * trained_with_mask, GLOBAL),
        actions=FactoredActions(options=(3, 2), starts=(0, 0), leaves=leaves),
        action_mask=MASK if trained_with_mask else None,
    )
    algorithm = make_algorithm(PPO, spec, network_config())
    policy, move, fire = Policy(algorithm, get_weights(make_module(algorithm))), np.eye(3), np.eye(2)
    for given in ((move[2], fire[0]), [move[2], fire[0]], {"fire": fire[0], "move": move[2]}):
        assert policy.act({"seen": np.zeros(3)}, action_mask=given) == {"move": 2, "fire": 0}
    for given in (
        (move[:2], fire[::-1]),
        {"fire": fire[::-1], "move": move[:2]},
        [(move[0], fire[1]), (move[1], fire[0])],
    ):
        actions = policy.act({"seen": np.zeros((2, 3))}, action_mask=given)
        assert (actions["move"].tolist(), actions["fire"].tolist()) == ([0, 1], [1, 0])
    with pytest.raises(ValueError, match="action_mask lacks the key 'fire'"):
        policy.act({"seen": np.zeros(3)}, action_mask={"move": move[0]})
