"""The encoders of images, replayed natively, against torch."""

import pytest
import torch
from builders import network_config

from rlpipe.engine.kernels import foreground
from rlpipe.engine.plan import Step
from rlpipe.engine.tape import Tape
from rlpipe.networks.encoder import Encoder
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import DiscreteActions, EnvSpec, ObsPart

FOREGROUND = {"subtract_background": True, "conv_filters": [[16, 6, 3], [8, 3, 2]]}


def encoder_and_images(shape, scale, **options):
    part = ObsPart(name="obs", kind="image", source_shape=shape, dtype="uint8", shift=(0.0,), scale=scale)
    torch.manual_seed(0)
    spec = EnvSpec(parts=(part,), actions=DiscreteActions(sizes=(2,), starts=(0,)))
    encoder = Encoder(spec, network_config(**options))
    scene = torch.randint(256, shape) * options.get("subtract_background", False)
    images = torch.where(torch.rand(9, *shape) < 0.02, torch.randint(256, (9, *shape)), scene).to(torch.uint8)
    encoder.calibrate({"obs": images}, Group(), is_blank=True)
    return encoder, images


def outputs(encoder, images):
    features = encoder({"obs": images})
    weights = torch.arange(features.numel()).view_as(features).cos()
    return [features, *torch.autograd.grad((features * weights).sum(), list(encoder.parameters()))]


def skips_background(tape):
    return any(isinstance(step, Step) and step.kernel is foreground._convolve for step in tape._program.steps)


@pytest.mark.parametrize(
    ("shape", "scale", "options", "left"),
    [
        ((10, 10, 4), (1.0,), {}, set()),
        ((10, 9, 4), (0.01,), {"pooled_filters": [35, 5, 1]}, set()),
        ((5, 7, 3), (0.5, 0.01, 2.0), {"conv_filters": [[11, 3, 2]]}, set()),
        ((44, 40, 4), (1 / 255,), FOREGROUND | {"halve_images": True}, set()),
        ((44, 40, 3), (1 / 255,), FOREGROUND | {"halve_images": True}, set()),
        ((22, 21, 4), (1 / 255,), FOREGROUND | {"keypoints": [16, 6, 2]}, set()),
        ((45, 40, 3), (1 / 255,), FOREGROUND | {"halve_images": True}, {"upsample_bilinear2d"}),
        ((10, 10, 4), (0.01,), {"encoder": "impala_cnn"}, {"max_pool2d_with_indices"}),
    ],
)
def test_features_and_gradients_are_torchs_after_any_change_of_weights_and_images(shape, scale, options, left):
    encoder, images = encoder_and_images(shape, scale, **options)
    tape = Tape(lambda: outputs(encoder, images))
    assert skips_background(tape)
    assert {call.name.removesuffix("_backward") for call in tape.left_to_torch} == left
    encoder.load_state_dict({name: x + 0.01 * torch.rand_like(x) for name, x in encoder.state_dict().items()})
    images.copy_(torch.randint(256, images.shape))
    for found, expected in zip(tape(), outputs(encoder, images), strict=True):
        assert (found - expected).norm() <= 1e-3 * expected.norm()


def test_an_encoder_in_bfloat16_still_skips_the_background():
    encoder, images = encoder_and_images((20, 20, 2), (1 / 255,), precision="bfloat16", **FOREGROUND)
    tape = Tape(lambda: [encoder({"obs": images})])
    assert skips_background(tape)
    torch.testing.assert_close(tape()[0], encoder({"obs": images}), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_halved_bytes_are_rounded_as_torch_rounds_them(channels):
    images = torch.randint(256, (3, 22, 42, channels), dtype=torch.uint8)

    def halved():
        return [torch.nn.functional.interpolate(images.permute(0, 3, 1, 2), (11, 21), mode="bilinear")]

    tape = Tape(halved)
    assert torch.equal(tape()[0], halved()[0]) and not tape.left_to_torch
