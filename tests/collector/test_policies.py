"""What a worker's copy of a policy keeps, and what an update changes."""

import random

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlpipe.collector.policies import PolicyCopy, pack_policy, pack_update


def drawing(kind, seed):
    generator, draw = {
        "Generator": (np.random.default_rng(seed), lambda own: own.random()),
        "RandomState": (np.random.RandomState(seed), lambda own: own.random_sample()),
        "Random": (random.Random(seed), lambda own: own.random()),
        "torch": (torch.Generator().manual_seed(seed), lambda own: torch.rand((), generator=own).item()),
        "space": (spaces.Box(0, 1, seed=seed), lambda own: own.sample().item()),
    }[kind]
    return lambda obs: draw(generator)


@pytest.mark.parametrize("kind", ["Generator", "RandomState", "Random", "torch", "space"])
def test_a_generator_that_a_policy_holds_differs_between_workers_and_batches_and_seeds_repeat_it(kind):
    def draws(users_seed, workers_seed):
        policy = drawing(kind, users_seed)
        copy = PolicyCopy(pack_policy(policy), workers_seed)
        first = copy.policy(None)
        copy.update(pack_update(policy))
        return [first, copy.policy(None)]

    assert len({*draws(0, 0), *draws(0, 1), *draws(1, 0)}) == 6
    assert draws(0, 0) == draws(0, 0)


def test_an_update_brings_a_modules_changed_attributes_and_leaves_the_workers_own():
    policy = torch.nn.Sequential(torch.nn.Linear(1, 1))
    policy[0].epsilon, policy.calls = 1.0, 0
    copy = PolicyCopy(pack_policy(policy.eval()), 0)
    copy.policy.calls = 7
    policy[0].epsilon, policy[0].bias.data = 0.1, torch.tensor([3.0])
    copy.update(pack_update(policy.train()))
    assert (copy.policy[0].epsilon, copy.policy[0].bias.item()) == (0.1, 3)
    assert (copy.policy.calls, copy.policy.training) == (7, False)
