import math

import pytest
import torch

from rlpipe import ops


def test_the_clipped_surrogate_gains_nothing_beyond_the_clip_and_loses_in_full():
    log_ratio, advantage = torch.tensor([2, 2, 0.5, 0.5, 1.1]).log(), torch.tensor([1.0, -1, 2, -2, 3])
    assert ops.clipped_surrogate(log_ratio, advantage, 0.2).tolist() == pytest.approx([1.2, -2, 1, -1.6, 3.3])


def test_the_truncated_surrogate_has_a_slope_of_the_advantage_times_a_ratio_of_at_most_one():
    log_prob = torch.tensor([0.5, 0.25]).log().requires_grad_()
    ops.truncated_surrogate(log_prob, log_prob - torch.tensor([0.25, 1]).log(), torch.tensor([3.0, 8])).sum().backward()
    assert log_prob.grad.tolist() == pytest.approx([3, 2])


def test_the_approximate_kl_averages_to_the_true_one():
    old, new = torch.tensor([0.5, 0.5]), torch.tensor([0.25, 0.75])
    assert torch.dot(old, ops.approximate_kl((new / old).log())).item() == pytest.approx(0.5 * math.log(4 / 3))


def test_huber_is_square_within_delta_and_has_that_slope_beyond():
    error = torch.tensor([-5.0, -1, 0, 3], requires_grad=True)
    (loss := ops.huber(error, 2)).sum().backward()
    assert (loss.tolist(), error.grad.tolist()) == ([8, 0.5, 0, 4], [-2, -1, 0, 2])


def test_a_sequences_priority_leaves_out_its_padding():
    error, mask = torch.tensor([[1.0], [3], [99]]), torch.tensor([[True], [True], [False]])
    assert ops.sequence_priority(error, mask, 0.9).item() == pytest.approx(0.9 * 3 + 0.1 * 2)


def test_advantage_learning_lowers_worse_actions_alone():
    target, taken, best = torch.tensor([[5.0, 5], [4, 1], [4, 4]])
    assert ops.advantage_learning_target(target, taken, best, 0.5).tolist() == [5, 3.5]
