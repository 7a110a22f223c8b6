"""The compiled loops against torch's own layers."""

import copy

import pytest
import torch
from builders import gym_env, make_job, network_config

from rlpipe.algorithms.apex_dqn import ApexDQN
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.compat import fallbacks
from rlpipe.engine import cpu_kernels
from rlpipe.engine.tape import Tape
from rlpipe.networks.encoder import Encoder, use_cpu_kernels
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import DiscreteActions, EnvSpec, ObsPart

FOREGROUND = {"subtract_background": True, "conv_filters": [[16, 6, 3], [8, 3, 2]]}


def pair(shape, scale=(1.0,), **options):
    part = ObsPart(name="obs", kind="image", source_shape=shape, dtype="uint8", shift=(0.0,), scale=scale)
    torch.manual_seed(0)
    plain = Encoder(EnvSpec(parts=(part,), actions=DiscreteActions(sizes=(2,), starts=(0,))), network_config(**options))
    scene = torch.randint(256, shape) * options.get("subtract_background", False)
    images = torch.where(torch.rand(9, *shape) < 0.1, torch.randint(256, (9, *shape)), scene).to(torch.uint8)
    plain.calibrate({"obs": images}, Group(), is_blank=True)
    use_cpu_kernels(fast := copy.deepcopy(plain), acts_eagerly=True)
    return plain, fast, images


def outputs(encoder, images):
    features = encoder({"obs": images})
    weights = torch.linspace(-1, 2, features.numel()).view_as(features)
    return [features, *torch.autograd.grad((features * weights).sum(), list(encoder.parameters()))]


def kernels_in(encoder, images):
    tape = Tape(lambda: [encoder({"obs": images})], [images])
    return {name for name in ("convolve", "halve") if f"rlpipe.{name}" in tape._replay.code}


@pytest.mark.parametrize(
    ("shape", "scale", "options", "kernels"),
    [
        ((10, 10, 4), (1.0,), {}, {"convolve"}),
        ((5, 7, 3), (0.5, 0.01, 2.0), {}, {"convolve"}),
        ((8, 8, 1), (0.01,), {"conv_filters": [[32, 3, 2]]}, {"convolve"}),
        ((44, 40, 4), (1 / 255,), FOREGROUND | {"halve_images": True}, {"convolve", "halve"}),
        ((44, 40, 3), (1 / 255,), {"halve_images": True}, {"halve"}),
        ((45, 40, 3), (1 / 255,), FOREGROUND | {"halve_images": True}, {"convolve"}),
        ((4, 4, 2), (1.0,), {}, set()),
        ((10, 10, 4), (1.0,), {"conv_filters": [[8, 3, 1]]}, set()),
        ((10, 10, 4), (1.0,), {"encoder": "impala_cnn"}, set()),
        ((10, 10, 4), (1.0,), {"normalize": True}, set()),
    ],
)
def test_features_and_gradients_are_torchs(shape, scale, options, kernels):
    plain, fast, images = pair(shape, scale, **options)
    assert kernels_in(fast, images) == kernels and not kernels_in(plain, images)
    channels_first = images.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)  # as a runner holds its frames
    for given in (images, channels_first, images[2:5], images.float()):
        for found, expected in zip(outputs(fast, given), outputs(plain, given), strict=True):
            assert (found - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("shape", [(3, 40, 38, 4), (3, 46, 42, 4), (0, 44, 40, 4)])
def test_images_of_another_shape_are_left_to_torch(shape):
    plain, fast, _ = pair((44, 40, 4), (1 / 255,), halve_images=True, **FOREGROUND)
    images = {"obs": torch.randint(256, shape, dtype=torch.uint8)}
    torch.testing.assert_close(fast(images), plain(images), atol=1e-4, rtol=1e-4)


def test_a_module_that_a_users_class_has_changed_keeps_all_its_layers():
    class Blind(ApexDQN):
        def make_module(self):
            module = super().make_module()
            module.encoder.branches[0].stack[0].register_forward_hook(lambda _, __, features: 0 * features)
            return module

    job = make_job(env=gym_env("MinAtar/Breakout-v0"))
    algorithm = Blind(algorithm_of(job).settings, job.spec, job.config.network)
    use_cpu_kernels(module := algorithm.make_module(), acts_eagerly=True)
    first, second = module({"obs": torch.randint(2, (2, 10, 10, 4), dtype=torch.uint8)})
    torch.testing.assert_close(first, second)


def test_a_recording_follows_new_weights_and_a_background_between_two_bytes():
    plain, fast, images = pair((20, 20, 2), (1 / 255,), **FOREGROUND)
    tape = Tape(lambda: outputs(fast, images), [images])
    plain.load_state_dict({name: value + 0.25 * torch.rand_like(value) for name, value in plain.state_dict().items()})
    fast.load_state_dict(plain.state_dict())
    for found, expected in zip(tape([images.flip(0)]), outputs(plain, images.flip(0)), strict=True):
        assert (found - expected).norm() <= 1e-3 * expected.norm()


def test_a_loop_that_cannot_be_compiled_is_left_out_with_a_warning(monkeypatch):
    monkeypatch.setattr(fallbacks, "_dropped", {})
    monkeypatch.delattr(cpu_kernels, "_scatter")
    plain, fast, images = pair((10, 10, 4))
    torch.testing.assert_close(fast({"obs": images}), plain({"obs": images}), atol=1e-3, rtol=1e-4)
    assert "without compiled loops for images" in fallbacks.dropped()[0]
