"""A user's class gets the set-up and the scaling that a built-in one gets."""

import inspect

import numpy as np
import pytest
import torch
from builders import network_config
from running import SMALL, train
from torch import nn

import rlpipe
from rlpipe.algorithms.base import algorithm_class
from rlpipe.algorithms.modules import make_module, set_weights
from rlpipe.config.compose import compose
from rlpipe.networks.scaling import put_scaler_before
from rlpipe.runtime.rebuild import algorithm_from
from rlpipe.spec.spaces import DiscreteActions, ObsPart
from rlpipe.store.checkpoints import load_checkpoint

INLINE = ["cluster=inline", "logger=none", *SMALL]


def unchanged(parent):
    """A subclass that overrides every public method with a call of its parent's. Recorded, it rounds the same."""

    def override(name):
        return lambda self, *arguments, **options: getattr(parent, name)(self, *arguments, **options)

    names = [name for name, _ in inspect.getmembers(parent, inspect.isfunction) if not name.startswith("_")]
    return type("Unchanged", (parent,), {name: override(name) for name in names} | {"traceable": True})


def saved(result):
    checkpoint = load_checkpoint(result.run_dir, "latest")
    config = {key: checkpoint.config[key] for key in ("env", "network", "replay", "cluster")}
    return config, checkpoint.config["algorithm"] | {"_target_": None}, checkpoint.snapshot.weights


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm=apex_dqn",
        "algorithm=apex_dqn env=gym env._target_=small.MaskedChoices",
        pytest.param("algorithm=apex_dqn env=minatar replay.capacity=1000", marks=pytest.mark.slow),
        "algorithm=r2d2",
        pytest.param("algorithm=agent57", marks=pytest.mark.slow),
        "algorithm=ppo",
        pytest.param("algorithm=ppo algorithm.core=gru", marks=pytest.mark.slow),
        pytest.param("algorithm=a2c", marks=pytest.mark.slow),
        pytest.param("algorithm=impala", marks=pytest.mark.slow),
        pytest.param("algorithm=apex_dpg env=pendulum", marks=pytest.mark.slow),
        "algorithm=sac env=pendulum",
    ],
)
def test_a_subclass_that_changes_nothing_gets_its_parents_settings_and_weights(settings):
    settings = [*INLINE, *settings.split(), "stop.env_steps=500", "evaluation.max_episode_steps=10"]
    kind = unchanged(algorithm_class(compose(settings)[0]["algorithm"]))
    own, parents = rlpipe.train(settings, algorithm=kind, quiet=True), rlpipe.train(settings, quiet=True)
    assert own.metrics["num_updates_lifetime"] > 3
    np.testing.assert_equal(saved(own), saved(parents))


class Pretrained(rlpipe.Network):
    size = 8

    def __init__(self, spec):
        super().__init__()
        layers = nn.Linear(spec.parts[0].shape[0], 8), nn.BatchNorm1d(8)
        self.frozen, self.trained = nn.Sequential(*layers).requires_grad_(False).eval(), nn.BatchNorm1d(8)

    def forward(self, obs):
        return self.trained(self.frozen(obs["obs"]))


@pytest.mark.parametrize("settings", ["algorithm=apex_dqn", "algorithm=ppo", "algorithm=sac env=pendulum"])
def test_a_frozen_part_in_evaluation_mode_keeps_its_weights_and_statistics(settings):
    settings = [*INLINE, *settings.split(), "evaluation.max_episode_steps=10"]
    first, last = (
        saved(rlpipe.train([*settings, f"stop.env_steps={steps}"], network=Pretrained, quiet=True))[2]
        for steps in (1, 500)
    )
    moved = {name for name in first if not np.array_equal(first[name], last[name])}
    assert "encoder.trained.running_mean" in moved and not [name for name in moved if ".frozen." in name]


def test_a_frozen_network_from_elsewhere_gets_raw_inputs_all_through_a_run():
    result = rlpipe.train([*INLINE, "stop.env_steps=500"], network=Pretrained, quiet=True)
    saved_run, obs = load_checkpoint(result.run_dir, "latest"), torch.tensor([[50.0, -3, 0, 1]])
    module = make_module(algorithm_from(saved_run.config, saved_run.spec, saved_run.snapshot.counters))
    set_weights(module, saved_run.snapshot.weights)
    network = module.encoder.eval()
    torch.testing.assert_close(network({"obs": obs}), network.trained(network.frozen(obs)))


class Centring(rlpipe.ApexDQN):
    def make_module(self):
        module = super().make_module()
        module.register_forward_pre_hook(lambda _, arguments: {"obs": arguments[0]["obs"] - 1e6})
        return module


def test_inputs_that_a_module_has_changed_are_not_scaled_by_the_raw_ones_statistics(capsys):
    result = rlpipe.train([*INLINE, "stop.env_steps=500"], algorithm=Centring, quiet=True)
    assert not saved(result)[2]["encoder.branches.0.seen"].any()
    assert "module changes obs before its network gets it" in capsys.readouterr().err


class FrozenEncoder(rlpipe.ApexDQN):
    def make_module(self):
        module = super().make_module()
        module.encoder.requires_grad_(False)
        return module


def test_a_subclass_that_freezes_the_encoder_starts_from_its_parents_run_and_keeps_the_encoders_scaling():
    parents = train("stop.env_steps=500")
    own = rlpipe.train([*INLINE, f"init_from={parents.run_dir}"], algorithm=FrozenEncoder, quiet=True)
    first, last = load_checkpoint(parents.run_dir).snapshot.weights, saved(own)[2]
    moved = {name.partition(".")[0] for name in first if not np.array_equal(first[name], last[name])}
    assert "head" in moved and "encoder" not in moved


class Plain(rlpipe.Network):
    size = 16

    def __init__(self, spec):
        super().__init__()
        self.layer = nn.Linear(spec.parts[0].shape[0], 16)

    def forward(self, obs):
        return self.layer(obs["obs"]).relu()


@pytest.mark.parametrize(("algorithm", "env"), [("apex_dqn", "FarFromZero"), ("ppo", "Timestamp")])
def test_a_users_network_gets_scaled_inputs(algorithm, env):
    own = [f"algorithm={algorithm}", "env=gym", f"env._target_=small.{env}", "algorithm.gamma=0", "algorithm.lr=1e-2"]
    result = rlpipe.train([*INLINE, *own, "stop.env_steps=2500"], network=Plain, quiet=True)
    assert result.metrics["evaluation/episode_return_mean"] == 10


def test_a_users_network_gets_discrete_leaves_masks_byte_images_and_leaves_that_are_not_listed_as_they_are():
    class Echo(rlpipe.Network):
        size = 1

        def __init__(self, spec):
            super().__init__()

        def forward(self, obs):
            self.seen = {name: x.flatten()[0].item() for name, x in obs.items()}
            return torch.zeros(len(obs["mask"]), 1)

    kinds = {"mask": ("vector", "uint8"), "image": ("image", "uint8"), "room": ("discrete", "int64")}
    kinds |= {"level": ("vector", "float32"), "id": ("vector", "float32")}
    parts = [ObsPart(name=name, kind=k, dtype=d, source_shape=(1, 1, 1)) for name, (k, d) in kinds.items()]
    spec = rlpipe.EnvSpec(parts=parts, actions=DiscreteActions(sizes=(1,), starts=(0,), shape=(), dtype="int64"))
    spec, network = spec.model_copy(update={"action_mask": "mask"}), Echo(spec)
    put_scaler_before(network, spec, network_config(normalize=["mask", "image", "room", "level"]))
    network.forward({part.name: torch.from_numpy(part.blank(1) + 200) for part in parts})
    assert network.seen == {"mask": 200, "image": 200, "room": 200, "level": 10, "id": 200}


def test_a_leaf_to_scale_that_does_not_exist_is_refused():
    with pytest.raises(rlpipe.ConfigError, match=r"network\.normalize names ob, which is no leaf.\n.*obs"):
        train("network.normalize=[ob]")
