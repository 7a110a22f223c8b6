import pytest
import torch

from rlpipe.networks.layers import QHead, dense


@pytest.mark.parametrize(
    ("dueling", "expected"), [(True, [[8, 9, 13], [16, 18, 26]]), (False, [[1, 2, 6], [2, 4, 12]])]
)
def test_a_dueling_head_centres_each_states_advantages_on_its_value(dueling, expected):
    head = QHead(1, 3, hidden=[], dueling=dueling, layer_norm=False)
    weights = {"advantage.0.weight": [[1.0], [2.0], [6.0]], "advantage.0.bias": [0.0] * 3}
    if dueling:
        weights |= {"value.0.weight": [[10.0]], "value.0.bias": [0.0]}
    head.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    assert head(torch.tensor([[1.0], [2.0]])).tolist() == expected
    assert head(torch.tensor([[[1.0], [2.0]]])).tolist() == [expected]  # with a time axis


@pytest.mark.parametrize(("layer_norm", "expected"), [(False, [10, 30]), (True, [0, 1])])
def test_layer_norm_comes_before_the_relu(layer_norm, expected):
    layers = dense([2, 2], layer_norm)
    layers[0].load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    assert layers(torch.tensor([10.0, 30.0])).tolist() == pytest.approx(expected)
