import gymnasium
import numpy as np
import pytest
from builders import Counter, counter_env, gym_env, make_source
from stepping import reset, step

from rlpipe.sources.gym import export_registration, import_registration
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, RunError

ZERO = np.array([0])


def trace(envs, steps):
    envs.reset(0)
    results = [step(envs, ZERO) for _ in range(steps)]
    return [(s.obs["obs"][0].tolist(), s.reward[0], s.terminated[0], s.done[0]) for s in results]


@pytest.mark.parametrize(("kwargs", "terminated"), [({"length": 2}, True), ({"max_episode_steps": 2}, False)])
def test_an_episodes_true_last_observation_comes_before_the_reset(kwargs, terminated):
    assert trace(make_source(counter_env(**kwargs)), 4) == [
        ([0, 1], 1, False, False),
        ([0, 2], 2, terminated, True),
        ([1, 0], 0, False, False),
        ([1, 1], 1, False, False),
    ]


def test_a_native_vector_environment_keeps_the_same_rules():
    steps = trace(make_source(gym_env("CartPole-v1", max_episode_steps=2)), 4)
    assert [row[1:] for row in steps] == [(1, False, False), (1, False, True), (0, False, False), (1, False, False)]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Acrobot-v1"])
def test_the_seed_decides_the_episodes_and_copies_differ(env_id):
    envs = make_source(gym_env(env_id), 2)
    first, again, other = (reset(envs, seed).obs["obs"].tolist() for seed in (1, 1, 50))
    assert first == again != other
    assert first[0] != first[1]


def test_a_reset_after_an_episodes_end_leaves_no_dummy_step_pending():
    envs = make_source(counter_env(length=2))
    trace(envs, 2)
    assert trace(envs, 1) == [([1, 1], 1, False, False)]


def test_an_id_without_a_version_means_the_newest():
    envs = make_source(gym_env("CartPole"))
    obs, steps, done = reset(envs, 0).obs["obs"], 0, False
    while not done:
        turns = step(envs, (obs @ [0.1, 0.5, 10, 2] > 0).astype(int))  # keeps the pole up
        obs, steps, done = turns.obs["obs"], steps + 1, turns.done[0]
    assert steps == 500  # v0 stops at 200


def test_a_registration_travels_to_a_process_that_lacks_it():
    gymnasium.register("OnlyHere-v0", lambda: Counter(length=1))
    exported = export_registration(EnvConfig(kind="gym", id="OnlyHere-v0"))
    del gymnasium.registry["OnlyHere-v0"]
    import_registration(exported)
    try:
        assert trace(make_source(gym_env("OnlyHere-v0")), 1) == [([0, 1], 1, True, True)]
    finally:
        del gymnasium.registry["OnlyHere-v0"]


@pytest.mark.parametrize(("game", "channels"), [("breakout", 4), ("space_invaders", 6)])
def test_minatar_games_are_images_of_bytes(game, channels):
    pytest.importorskip("minatar")
    obs = reset(make_source({"kind": "minatar", "game": game}, 2)).obs["obs"]
    assert (obs.shape, obs.dtype, obs.max()) == ((2, 10, 10, channels), np.uint8, 1)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (gym_env("Cartpol-v1"), "unknown environment Cartpol-v1.\nDid you mean CartPole-v1"),
        (gym_env("qqqq"), "unknown environment qqqq.\nFor an environment of your own, write env.id=module:Id"),
        (gym_env("no_such_module:Maze-v0"), "needs the module no_such_module, and importing it raised ModuleNotFound"),
        ({"kind": "minatar", "game": "brekout"}, "unknown MinAtar game brekout.\nDid you mean breakout"),
    ],
)
def test_a_wrong_setting_names_the_cause_and_the_cure(env, message):
    with pytest.raises(ConfigError, match=message):
        make_source(env)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_mistyped_argument_is_named_with_no_stray_traceback():
    with pytest.raises(ConfigError, match="could not be created: TypeError: .*gravty.*\nCheck env.kwargs"):
        make_source(gym_env("CartPole-v1", gravty=3))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("init", r"could not be created: RuntimeError: the simulator broke \(builders.py:\d+\)"),
        ("reset", r"failed in reset with RuntimeError: the simulator broke \(builders.py:\d+\)"),
        ("step", r"raised RuntimeError: the simulator broke \(builders.py:\d+\)"),
        ("nan_reset", r"returned an observation \(obs/position\) that is NaN or infinite"),
        ("nan_obs", r"returned an observation \(obs/position\) that is NaN or infinite"),
        ("inf_obs", r"returned an observation \(obs/position\) that is NaN or infinite"),
        ("nan_reward", "returned a reward that is NaN or infinite"),
        ("inf_reward", "returned a reward that is NaN or infinite"),
        ("room_too_low", r"returned an observation \(obs/room\) outside its space"),
        ("room_too_high", r"returned an observation \(obs/room\) outside its space"),
    ],
)
def test_a_fault_in_the_environment_is_a_run_error_that_names_it(fault, message):
    with pytest.raises(RunError, match=f"the environment builders:Faulty-v0 {message}"):
        envs = make_source(gym_env("builders:Faulty-v0", fault=fault) | {"max_restarts": 0})
        envs.reset(0)
        step(envs, ZERO)
