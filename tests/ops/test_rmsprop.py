import pytest
import torch

from rlpipe.ops.rmsprop import CentredRMSProp


def path(gradients, **settings):
    parameter = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = CentredRMSProp([parameter], **settings)
    positions = []
    for gradient in gradients:
        parameter.grad = torch.full_like(parameter, gradient)
        optimizer.step()
        positions.append(parameter.item())
    return positions


def test_steps_are_divided_by_the_root_of_the_centred_variance():
    # Mean 2 and square 8, then mean -1 and square 12: the roots are of 4 + 5 and 11 + 5.
    assert path([4, -4], lr=0.3, eps=5, decay=0.5) == pytest.approx([-0.4, -0.1])


def test_epsilon_is_inside_the_root():
    # With epsilon outside, this step would be 2.72.
    assert path([1e-6], lr=1, eps=1.5e-7) == pytest.approx([-2.581988e-3])


def test_the_default_decay_is_the_papers():
    assert path([1], lr=1, eps=0.0150) == pytest.approx([-4])  # 0.05 - 0.05**2 + 0.015 = 0.25**2


def test_a_parameter_without_a_gradient_stays():
    used, unused = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    used.grad = torch.ones(1)
    CentredRMSProp([unused, used], lr=1, eps=0.015).step()
    assert [unused.item(), used.item()] == pytest.approx([1, -3])
