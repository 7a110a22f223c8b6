"""A policy acts on a batch as it would on each of its observations."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

import rlpipe
from rlpipe.algorithms.base import make_algorithm
from rlpipe.algorithms.modules import get_weights, make_module
from rlpipe.config.from_python import compose_from_python
from rlpipe.config.preflight import prepare
from rlpipe.spec.objects import as_targets

VECTOR = spaces.Box(-1, 1, (3,))
NESTED = spaces.Dict(place=VECTOR, more=spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 255, (3, 8, 8), np.uint8)]))


def policies(count, algorithm, observations, actions):
    class Spaces(gymnasium.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            return observations.sample(), {}

        def step(self, action):
            return observations.sample(), 0.0, False, False, {}

    overrides = {"algorithm": algorithm, "cluster": "inline", "logger": "none", "replay.capacity": 20_000}
    job = prepare(*compose_from_python(overrides, as_targets(env=Spaces)), warn=print)
    made = make_algorithm(job.config.algorithm, job.spec, job.config.network)
    rng = np.random.default_rng(0)
    weights = get_weights(make_module(made))
    weights = {name: w + rng.normal(0, 0.1, w.shape) if "weight" in name else w for name, w in weights.items()}
    return [rlpipe.Policy(made, weights) for _ in range(count)]


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions"),
    [
        ("r2d2", NESTED, spaces.MultiDiscrete([2, 3])),
        ("r2d2", spaces.Discrete(5), spaces.Discrete(3, start=2)),
        ("ppo", VECTOR, spaces.Box(-2, 2, (2,))),
    ],
)
def test_a_batch_acts_as_its_single_observations_do(algorithm, observations, actions):
    together, *apart = policies(4, algorithm, observations, actions)
    batches, rng = batch_space(observations, 3), np.random.default_rng(0)
    batches.seed(0)
    for step in range(8):
        batch, rewards, starting = batches.sample(), rng.normal(size=3), np.arange(3) == step % 4
        together.reset(starting)
        for index in np.flatnonzero(starting):
            apart[index].reset()
        chosen = together.act(batch, rewards)
        singles = [policy.act(*each) for policy, *each in zip(apart, iterate(batches, batch), rewards, strict=True)]
        assert chosen in batch_space(actions, 3)
        np.testing.assert_allclose(chosen, singles, atol=1e-5)
        np.testing.assert_allclose(together.last_value, [policy.last_value for policy in apart], atol=1e-4)


def test_wrong_shapes_are_named():
    (policy,) = policies(1, "r2d2", NESTED, spaces.Discrete(2))
    batch = batch_space(NESTED, 3).sample()
    policy.act(batch, reward=1.0)
    with pytest.raises(ValueError, match=r"more/0 of shape \(\), with a leading 2 in this batch, and got \(3,\)"):
        policy.act(batch | {"place": batch["place"][:2]})
    with pytest.raises(ValueError, match=r"reward is a number or has shape \(3,\)"):
        policy.act(batch, np.zeros((3, 1)))
    for mask in ([0, 1, 2], [True, False]):
        with pytest.raises(ValueError, match="mask is 3 booleans"):
            policy.reset(mask)
    with pytest.raises(ValueError, match="remembers 3 episodes"):
        policy.act(NESTED.sample())
    policy.reset()
    assert type(policy.act(NESTED.sample())) is int and type(policy.last_value) is float


def test_a_policy_without_memory_takes_any_size_at_any_time():
    (policy,) = policies(1, "apex_dqn", VECTOR, spaces.Discrete(2))
    assert [np.shape(policy.act(np.zeros(shape))) for shape in [(5, 3), (3,), (1, 3)]] == [(5,), (), (1,)]
