from collections import deque

import gymnasium
import numpy as np
import pytest
from builders import every_item, gym_env, make_job, make_source
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from stepping import spec_of, step

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.learning.learner import Learner
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.sources.opening import open_source
from rlpipe.sources.spaces import describe_spaces
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.metrics import Tally
from rlpipe.spec.spaces import EnvSpec

COMBINED = {"factored_actions": False}


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


def whole(obs):
    return {"obs": np.ravel(obs)}


# name -> the space, and the arrays that the learner should get for one of its members
OBSERVATIONS = {
    "box": (Box(-1, 1, (3,)), whole),
    "scalar": (Box(-1, 1, ()), whole),
    "unbounded float64": (Box(-np.inf, np.inf, (3,), np.float64), lambda obs: whole(obs.astype(np.float32))),
    "integers": (Box(-5, 5, (3,), np.int64), whole),
    "matrix": (Box(-1, 1, (2, 3)), whole),
    "bytes": (pixels(128), whole),
    "discrete": (Discrete(4), whole),
    "discrete from -2": (Discrete(4, start=-2), whole),
    "multi-discrete": (MultiDiscrete([[2, 3], [4, 5]], start=[[0, -1], [10, 1]]), whole),
    "multi-binary": (MultiBinary([2, 3]), whole),
    "grey": (pixels(12, 10), lambda obs: {"obs": obs[..., None]}),
    "channels last": (pixels(12, 10, 3), lambda obs: {"obs": obs}),
    "channels first": (pixels(3, 12, 10), lambda obs: {"obs": np.moveaxis(obs, 0, -1)}),
    "float image": (Box(0, 1, (2, 6, 6)), lambda obs: {"obs": np.moveaxis(obs, 0, -1)}),
    "bool image": (Box(0, 1, (6, 6, 7), bool), lambda obs: {"obs": obs}),
    "tuple": (Tuple([Discrete(3, start=1), Box(-1, 1, (2,))]), lambda obs: {"obs/0": [obs[0]], "obs/1": obs[1]}),
    "dict": (Dict(a=MultiBinary(2), b=Discrete(3)), lambda obs: {"obs/a": obs["a"], "obs/b": [obs["b"]]}),
    "nested": (
        Dict(eye=pixels(8, 8, 3), arm=Tuple([Box(-1, 1, (2,)), Dict(grip=Discrete(2))])),
        lambda obs: {"obs/eye": obs["eye"], "obs/arm/0": obs["arm"][0], "obs/arm/1/grip": [obs["arm"][1]["grip"]]},
    ),
}


@pytest.mark.parametrize(("space", "expected"), OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_observations_reach_the_learner_intact_and_train_it(space, expected):
    shown = deque()
    env = gym_env("builders:AnySpaces-v0", observation_space=space, shown=shown)
    job = make_job(env=env, algorithm={"n_step": 1}, replay={"prioritized": False})
    algorithm = algorithm_of(job)
    replay = ReplayBuffer(job.spec, job.config.replay, algorithm.view(), 0)
    replay.add(EnvRunner(job, 0).sample())
    sample = every_item(replay, draws=16)

    assert sample.keys.tolist() == list(range(7))
    for t in range(7):
        for got, raw in ((sample.batch.obs, shown[t]), (sample.batch.next_obs, shown[t + 1])):
            wanted = {name: np.asarray(part).tolist() for name, part in expected(raw).items()}
            assert {name: part[t].tolist() for name, part in got.items()} == wanted
    learner = Learner(algorithm, 0)
    errors = [learner.update(sample, Tally()).mean() for _ in range(5)]
    assert errors[-1] < errors[0]
    assert EnvSpec.model_validate_json(job.spec.model_dump_json()) == job.spec


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Discrete(3), [0, 1, 2]),
        (Discrete(3, start=-1), [-1, 0, 1]),
        (MultiDiscrete([2, 3], start=[5, -1]), [[5, -1], [5, 0], [5, 1], [6, -1], [6, 0], [6, 1]]),
        (MultiDiscrete([[2], [2]]), [[[0], [0]], [[0], [1]], [[1], [0]], [[1], [1]]]),
        (MultiBinary(2), [[0, 0], [0, 1], [1, 0], [1, 1]]),
    ],
    ids=str,
)
def test_our_actions_from_zero_cover_the_environments_own(space, expected):
    taken = deque()
    envs = make_source(gym_env("builders:AnySpaces-v0", action_space=space, taken=taken) | COMBINED, len(expected))
    envs.reset(0)
    step(envs, np.arange(spec_of(envs).actions.n))
    assert [action.tolist() for action in taken] == expected
    assert all(action in space for action in taken)


def test_the_replay_gets_our_actions_and_the_environment_its_own():
    taken = deque()
    env = gym_env("builders:AnySpaces-v0", action_space=Discrete(3, start=10), taken=taken)
    fragment = EnvRunner(make_job(env=env, algorithm={"epsilon_base": 1}), 0).sample()
    assert (fragment.action[:, 0] + 10).tolist() == list(taken)


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ((84, 84, 3), (84, 84, 3)),
        ((4, 84, 84), (84, 84, 4)),
        ((210, 160, 3), (210, 160, 3)),
        ((3, 210, 160), (210, 160, 3)),
        ((5, 5, 16), (5, 5, 16)),
        ((16, 5, 5), (5, 5, 16)),
        ((84, 84), (84, 84, 1)),
        ((4, 4), (16,)),
    ],
)
def test_the_channel_axis_is_found(source, shape):
    assert describe_spaces(pixels(*source), Discrete(2)).parts[0].shape == shape


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (Dict(note=Text(5)), Discrete(2), "observations of type Text are not supported"),
        (Dict(), Discrete(2), "is empty"),
        (Discrete(10**9), Discrete(2), "obs has 1,000,000,000 values, and a network takes at most 1,000,000"),
        (Discrete(2), Discrete(10**9), "action has 1,000,000,000 values, and a network takes at most 1,000,000"),
        (Box(-1, 1, (10**6 + 1,)), Discrete(2), "obs has 1,000,001 values, and a network takes at most 1,000,000"),
        (Discrete(2), Box(-1, 1, (10**6 + 1,)), "action has 1,000,001 values"),
        (MultiBinary(10**6 + 1), Discrete(2), "obs has 1,000,001 values"),
        (pixels(2000, 2000, 3), Discrete(2), "observation has 12,000,000 numbers, and a run takes at most 10,000,000"),
        (Discrete(2), MultiBinary(10**12), "action has 1,000,000,000,000 numbers"),
        (Discrete(2), Tuple([Discrete(10**6)] * 2), "action has 2,000,000 values"),
        (Discrete(2), MultiBinary(20_000), "has about 1e6021 combinations"),
        (Discrete(2), Box(0, 10**7, (2,), np.int64), "action has 20,000,002 values"),
        (Discrete(2), Tuple([Discrete(2), Text(3)]), "action/1 is a Text, which no algorithm can choose"),
        (Discrete(2), MultiBinary(13), "has 8,192 combinations"),
    ],
)
def test_a_space_that_cannot_be_learned_is_refused(observations, actions, message):
    with pytest.raises(ConfigError, match=message):
        describe_spaces(observations, actions, EnvConfig(kind="gym", id="any", **COMBINED))


class Vast(gymnasium.Env):
    observation_space, action_space = MultiBinary(10**15), Discrete(2)  # no machine could allocate one


@pytest.mark.parametrize("threaded", [False, True])
def test_a_vast_space_is_refused_before_it_is_batched(threaded, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Vast-v0", gymnasium.envs.registration.EnvSpec("Vast-v0", Vast))
    with pytest.raises(ConfigError, match="a run takes at most 10,000,000"):
        open_source(EnvConfig(kind="gym", id="Vast-v0", threaded=threaded), 2)
