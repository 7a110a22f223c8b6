from itertools import count

import pytest
from builders import make_experiment

from rlpipe.learning.weight_sync import WeightSync
from rlpipe.spec.fragment import Weights


def publications(requests, **cluster):
    """The number of the publication that each request carries."""
    numbers = count()
    config = make_experiment(cluster={"num_env_runners": max(requests) + 1} | cluster).cluster
    sync = WeightSync(config, lambda weights: weights.version)
    return [sync.for_next_request(runner, lambda: Weights(next(numbers), {})) for runner in requests]


@pytest.mark.parametrize(
    ("steps", "expected"), [(1, [0, 1, 2, 3]), (8, [0, 1, 2, 3]), (9, [0, None, 1, None]), (24, [0, None, None, 1])]
)
def test_weights_go_with_the_first_request_and_then_once_a_period(steps, expected):
    assert publications([0] * 4, rollout_fragment_length=8, weight_sync_steps=steps) == expected


def test_many_runners_share_one_publication():
    assert publications(list(range(50)) * 2) == [0] * 50 + [1] * 50


def test_a_slow_runner_gets_the_fast_ones_newest_publication():
    assert publications([0, 1, 0, 0, 0, 1, 1, 0]) == [0, 0, 1, 2, 3, 3, 4, 4]
