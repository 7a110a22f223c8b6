import pytest
import torch

from rlpipe.ops import linear_scan


def looped(decay, drive):
    states = [drive[0]]
    for t in range(1, len(drive)):
        states.append(decay[t] * states[-1] + drive[t])
    return torch.stack(states)


def test_the_scan_by_hand():
    assert linear_scan(torch.tensor([9, 0.5, 2, 0, -1]), torch.tensor([4.0, 1, 1, 5, 1])).tolist() == [4, 3, 7, 5, -4]
    assert linear_scan(torch.full((4,), 1j), torch.ones(4, dtype=torch.cfloat)).tolist() == [1, 1 + 1j, 1j, 0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("width", [1, 2], ids=["broadcast", "each its own"])
def test_the_scan_and_its_gradients_are_a_loops_at_every_length(dtype, width):
    torch.manual_seed(0)
    for length in range(1, 20):
        inputs = [torch.randn(length, n, 3, dtype=dtype, requires_grad=True) for n in (width, 2)]
        found, expected, grad = linear_scan(*inputs), looped(*inputs), torch.randn_like(inputs[1])
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(states, inputs, grad, materialize_grads=True) for states in (found, expected))
        )
