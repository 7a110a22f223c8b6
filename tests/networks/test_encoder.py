import numpy as np
import pytest
import torch
from builders import network_config
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from rlpipe.networks.encoder import Encoder
from rlpipe.replay.views import as_tensors
from rlpipe.sources.spaces import describe_spaces
from rlpipe.spec.errors import ConfigError


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


def encode(space, observations, **network):
    spec = describe_spaces(space, Discrete(2))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        encoder = Encoder(spec, network_config(**network))
    features = encoder(as_tensors(spec.encode(observations)))
    assert features.shape[1] == encoder.size
    return features


@pytest.mark.parametrize(
    ("encoder", "shape", "convolved", "usual"),
    [
        ("nature_cnn", (4, 84, 84), 7 * 7 * 64, 512),
        ("nature_cnn", (36, 36, 1), 64, 512),
        ("impala_cnn", (4, 84, 84), 11 * 11 * 32, 256),
        ("impala_cnn", (10, 10, 4), 2 * 2 * 32, 256),
        ("small_cnn", (4, 84, 84), 4 * 4 * 32, 256),
        ("small_cnn", (36, 36, 1), 32, 256),
        ("small_cnn", (17, 35, 3), 3 * 7 * 32, 256),
        ("small_cnn", (10, 10, 4), 8 * 8 * 16, 128),
        ("small_cnn", (2, 2, 1), 16, 128),
        ("auto", (10, 10, 4), 8 * 8 * 16, 128),
        ("auto", (5,), 5, 128),
        ("mlp", (10, 10, 4), 400, 128),
    ],
)
def test_output_shapes(encoder, shape, convolved, usual):
    space, batch = pixels(*shape), np.zeros((3, *shape), np.uint8)
    for hidden, width in (([], convolved), (None, usual), ([9, 7], 7)):
        assert encode(space, batch, encoder=encoder, hidden=hidden).shape == (3, width)


def test_bounded_numbers_are_scaled_to_plus_or_minus_one_and_the_rest_left_alone():
    low, high = np.array([[10, 0, -np.inf, 0, -1e9, 3], [20, 1, np.inf, np.inf, 1e9, 3]], np.float32)
    features = encode(Box(low, high), np.array([[10, 0, -7, 7, 7, 3], [17.5, 1, 7, 0, -7, 3]]), hidden=[])
    assert features.tolist() == [[-1, 0, -7, 7, 7, 3], [0.5, 1, 7, 0, -7, 3]]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_pixels_are_scaled_and_the_callers_array_is_untouched(dtype):
    batch = np.array([0, 255, 51, 204], dtype).reshape(1, 2, 2, 1)
    features = encode(Box(0, 255, (2, 2, 1), dtype), batch, encoder="mlp", hidden=[])
    assert features[0].tolist() == pytest.approx([-1, 1, -0.6, 0.6])
    assert batch.ravel().tolist() == [0, 255, 51, 204]


def test_discrete_parts_are_one_hot_from_their_start():
    space = Dict(a=Discrete(3, start=-1), b=MultiDiscrete([2, 3], start=[5, 0]))
    features = encode(space, {"a": np.array([-1, 1]), "b": np.array([[6, 0], [5, 2]])}, hidden=[])
    assert features.tolist() == [[1, 0, 0, 0, 1, 1, 0, 0], [0, 0, 1, 1, 0, 0, 0, 1]]


def test_both_channel_orders_give_the_same_features():
    last = np.random.default_rng(0).integers(256, size=(2, 12, 10, 3), dtype=np.uint8)
    first = np.ascontiguousarray(last.transpose(0, 3, 1, 2))
    assert torch.equal(encode(pixels(12, 10, 3), last), encode(pixels(3, 12, 10), first))


def test_bfloat16_gives_float32_features_close_to_the_exact_ones():
    batch = np.random.default_rng(0).integers(256, size=(2, 10, 10, 3), dtype=np.uint8)
    exact, rounded = (encode(pixels(10, 10, 3), batch, precision=precision) for precision in ("float32", "bfloat16"))
    torch.testing.assert_close(rounded, exact, atol=0.02, rtol=0)
    assert not torch.equal(rounded, exact)


@pytest.mark.parametrize(
    ("shape", "message"), [((5,), "needs images, .*\nTry network=mlp"), ((35, 40, 3), "35x40.\nTry network=small_cnn")]
)
def test_a_network_that_does_not_fit_the_observations_names_one_that_does(shape, message):
    with pytest.raises(ConfigError, match=message):
        encode(pixels(*shape), np.zeros((1, *shape)), encoder="nature_cnn")
