import pytest
import torch
from builders import network_config

from rlpipe.networks.encoder import Encoder
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import DiscreteActions, EnvSpec, ObsPart

PART = ObsPart(name="obs", kind="image", source_shape=(4, 4, 1), dtype="uint8", shift=(100.0,), scale=(0.01,))
SPEC = EnvSpec(parts=(PART,), actions=DiscreteActions(sizes=(2,), starts=(0,)))


def plain_encoder(**options):
    """No layers, so its features are the pixels as the first convolution would get them."""
    return Encoder(SPEC, network_config(conv_filters=[], hidden=[], **options))


def test_halving_averages_each_square_of_four_pixels():
    image = torch.tensor([[0, 0, 200, 200], [0, 200, 200, 200], [100] * 4, [100] * 4], dtype=torch.uint8)
    features = plain_encoder(halve_images=True)({"obs": image.reshape(1, 4, 4, 1)})
    assert features.tolist() == [pytest.approx([-0.5, 1, 0, 0])]


def test_the_background_is_the_median_of_a_batch_and_leaves_only_what_moves():
    images = torch.arange(16, dtype=torch.uint8).reshape(1, 4, 4, 1).repeat(3, 1, 1, 1)
    images[0, 0, 1] += 50
    encoder = plain_encoder(subtract_background=True)
    encoder.calibrate({"obs": images}, Group(), is_blank=True)
    assert encoder({"obs": images}).tolist() == [pytest.approx([0, 2] + [0] * 14), [0] * 16, [0] * 16]


@pytest.mark.parametrize(("row", "column"), [(0, 0), (2, 1), (3, 2)])
def test_a_pooled_filter_finds_its_pattern_wherever_it_is(row, column):
    encoder = plain_encoder(pooled_filters=[2, 3, 1])
    weights = torch.zeros(2, 1, 3, 3)
    weights[0, 0, 1, 1:] = weights[1, 0, 1:, 1] = 1  # two bright pixels side by side, and one above the other
    encoder.branches[0].pooled.load_state_dict({"weight": weights, "bias": torch.tensor([-1.5, -1.5])})
    image = torch.full((1, 4, 4, 1), 100, dtype=torch.uint8)
    image[0, row, column : column + 2] = 200
    assert encoder({"obs": image})[0, 16:].tolist() == pytest.approx([1.5, 0])


@pytest.mark.parametrize(
    ("bright", "expected"),
    [
        ({(0, 3): 200}, [-6, 6]),
        ({(2, 1): 250}, [2, -2]),
        ({(3, 0): 200, (3, 1): 200}, [6, -4]),  # halfway between two equal responses
        ({(0, 0): 150, (3, 0): 200}, [6 * 15 / 17, -6]),  # half the response has a sixteenth of the weight
        ({}, [0, 0]),
    ],
)
def test_a_keypoint_is_the_row_and_column_at_which_its_filter_responds(bright, expected):
    encoder = plain_encoder(keypoints=[1, 1, 1])
    encoder.branches[0].keypoints.load_state_dict({"weight": torch.ones(1, 1, 1, 1), "bias": torch.zeros(1)})
    image = torch.full((1, 4, 4, 1), 100, dtype=torch.uint8)
    for (row, column), value in bright.items():
        image[0, row, column] = value
    assert encoder({"obs": image})[0, 16:].tolist() == pytest.approx(expected, abs=0.01)


def test_filters_that_leave_no_pixel_are_refused():
    with pytest.raises(ConfigError, match="conv_filters leave nothing of 4x4"):
        Encoder(SPEC, network_config(conv_filters=[[8, 3, 1], [8, 3, 1]]))
