import pytest
import torch
from builders import network_config

from rlpipe.networks.convolutions import convolutions
from rlpipe.networks.layers import Dense, QHead

ADVANTAGES = {"output0.weight": [[1.0], [2.0], [6.0]], "output0.bias": [0.0] * 3}
JOINT = {"output0.weight": [[1.0], [2.0], [6.0], [10.0]], "output0.bias": [0.0] * 4}
STREAMS = ADVANTAGES | {
    "hidden0.linear0.weight": [[1.0]],
    "hidden0.linear0.bias": [0.0],
    "hidden1.linear0.weight": [[2.0]],
    "hidden1.linear0.bias": [0.0],
    "output1.weight": [[5.0]],
    "output1.bias": [0.0],
}


@pytest.mark.parametrize(
    ("dueling", "hidden", "weights", "expected"),
    [
        (True, [], JOINT, [[8.0, 9, 13], [16, 18, 26]]),
        (True, [1], STREAMS, [[8.0, 9, 13], [16, 18, 26]]),
        (False, [], ADVANTAGES, [[1.0, 2, 6], [2, 4, 12]]),
    ],
)
def test_a_dueling_head_centres_each_states_advantages_on_its_value(dueling, hidden, weights, expected):
    head = QHead(1, 3, hidden, dueling, layer_norm=False)
    head.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    torch.testing.assert_close(head(torch.tensor([[1.0], [2.0]])), torch.tensor(expected))
    torch.testing.assert_close(head(torch.tensor([[[1.0], [2.0]]])), torch.tensor([expected]))  # with a time axis


@pytest.mark.parametrize(("layer_norm", "expected"), [(False, [10, 30]), (True, [0, 1])])
def test_layer_norm_comes_before_the_relu(layer_norm, expected):
    layers = Dense([2, 2], layer_norm)
    layers.linear0.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    assert layers(torch.tensor([10.0, 30.0])).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(10, 7, 4), (2, 5, 1)])
def test_a_small_grids_gathered_convolution_is_a_convolution(shape):
    stack, _ = convolutions(network_config(), shape)
    x = torch.randn(3, shape[2], *shape[:2])
    torch.testing.assert_close(stack(x), torch.conv2d(x, stack[0].weight, stack[0].bias).relu())
