import math

import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from rlpipe.networks.distributions import Categorical, Factored, Gaussian, Laplace, Product, Squashed

DRAWS = 20_000


def test_a_masked_action_is_never_greedy_drawn_or_counted_in_the_entropy():
    logits = torch.tensor([1.0, 3, 100]).log().expand(DRAWS, 3).clone().requires_grad_()
    policy = Categorical(logits, torch.tensor([True, True, False]))
    drawn = policy.sample(np.random.default_rng(0))
    assert (policy.mode()[0], drawn.max()) == (1, 1) and drawn.float().mean() == pytest.approx(0.75, abs=0.01)
    assert policy.log_prob(policy.mode())[0].item() == pytest.approx(math.log(0.75))
    assert policy.entropy()[0].item() == pytest.approx(-0.25 * math.log(0.25) - 0.75 * math.log(0.75))
    policy.entropy().sum().backward()
    assert logits.grad.isfinite().all() and not logits.grad[:, 2].any()


def test_a_mask_that_allows_nothing_gives_no_nan_and_no_padding():
    policy = Factored(torch.zeros(1, 5), [2, 3], torch.zeros(1, 5, dtype=torch.bool))
    assert policy.entropy().item() == pytest.approx(math.log(6))


def test_factored_choices_of_unequal_sizes_are_independent():
    logits, mask = torch.tensor([1.0, 3, 1, 1, 2]).log(), torch.tensor([True, True, False, True, True])
    policy = Factored(logits.expand(DRAWS, 5), [2, 3], mask)
    assert policy.mode()[0].tolist() == [1, 2]
    assert policy.log_prob(policy.mode())[0].item() == pytest.approx(math.log(0.75 * 2 / 3))
    assert policy.sample(np.random.default_rng(0)).float().mean(0).tolist() == pytest.approx([0.75, 5 / 3], abs=0.01)


@pytest.mark.parametrize("kind", [Gaussian, Squashed])
def test_densities_are_torchs_and_the_entropy_is_that_of_the_draws(kind):
    torch.manual_seed(0)
    mean, std = torch.tensor([0.3, -0.5]).expand(DRAWS, 2), torch.tensor([0.5, 0.8])
    policy, theirs = kind(mean, std.log()), Normal(mean, std)
    theirs = TransformedDistribution(theirs, TanhTransform()) if kind is Squashed else theirs
    drawn = policy.sample(np.random.default_rng(0))
    torch.testing.assert_close(policy.log_prob(drawn), theirs.log_prob(drawn).sum(-1), atol=1e-3, rtol=1e-3)
    assert policy.entropy().mean().item() == pytest.approx(-policy.log_prob(drawn).mean().item(), abs=0.03)


def test_a_product_lays_its_parts_end_to_end():
    policy = Product([Factored(torch.tensor([[1.0, 3]]).log(), [2]), Gaussian(torch.tensor([[0.5]]), torch.zeros(1))])
    assert policy.mode().tolist() == [[1, 0.5]] and policy.sample(np.random.default_rng(0)).shape == (1, 2)
    assert policy.log_prob(torch.tensor([[0, 1.5]])).item() == pytest.approx(math.log(0.25) - 0.5 - 0.918939)
    assert policy.entropy().item() == pytest.approx(0.562335 + 1.418939)


def test_a_laplace_distribution_has_the_deviation_that_it_is_given():
    ours = Laplace(torch.full((20_000, 1), 0.5), torch.tensor([3.0]).log())
    theirs = torch.distributions.Laplace(0.5, 3 / 2**0.5)
    action = ours.sample(np.random.default_rng(0))
    assert (action.mean(), action.std()) == pytest.approx((0.5, 3), abs=0.1)
    torch.testing.assert_close(ours.log_prob(action), theirs.log_prob(action[:, 0]))
    assert ours.entropy()[0] == pytest.approx(theirs.entropy())
