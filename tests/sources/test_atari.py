import numpy as np
import pytest
from ale_py import ALEInterface, roms
from builders import atari_env, every_item, make_job, make_source
from stepping import reset, spec_of, step

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.spec.errors import ConfigError

FIRE = np.array([1])


def test_a_frame_is_the_maximum_of_the_last_two_of_its_skip_and_rewards_are_their_raw_sum():
    # At the screen's own size nothing is resampled, so frames compare exactly.
    envs = make_source(atari_env("space_invaders") | {"kwargs": {"img_height": 210, "img_width": 160}})
    envs.reset(0)
    ale = ALEInterface()
    ale.setFloat("repeat_action_probability", 0)
    ale.loadROM(roms.get_rom_path("space_invaders"))
    ale.reset_game()
    flickers, rewards = 0, []
    for action in np.random.default_rng(0).integers(6, size=120):
        turns = step(envs, np.array([action]))
        reward, screens = 0, []
        for _ in range(4):
            reward += ale.act(ale.getMinimalActionSet()[action])
            screens.append(ale.getScreenGrayscale())
        frame = turns.obs["obs"][0, ..., -1]
        assert np.array_equal(frame, np.maximum(screens[2], screens[3]))
        assert turns.reward[0] == reward
        flickers += not any(np.array_equal(frame, other) for other in (*screens, np.max(screens, 0)))
        rewards.append(reward)
    assert flickers > 10  # or the comparison could not tell one pooling from another
    assert max(rewards) > 1


def test_the_frame_cap_counts_emulator_frames_and_is_no_termination():
    envs = make_source(atari_env("breakout", max_frames=20))
    assert reset(envs, 0).obs["obs"].shape == (1, 84, 84, 4)
    steps = [step(envs, FIRE) for _ in range(6)]
    assert [turns.done[0] for turns in steps] == [False, False, False, False, True, False]
    assert not any(turns.terminated[0] for turns in steps)


def test_an_episode_ends_with_the_last_life_and_not_before():
    envs = make_source(atari_env("breakout") | {"info_keys": ["lives"]})
    envs.reset(0)
    lives = []
    for _ in range(500):
        turns = step(envs, FIRE)
        lives.append(turns.info["lives"][1][0])
        if turns.done[0]:
            break
    assert turns.terminated[0]
    assert list(dict.fromkeys(lives)) == [5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize("stack", [1, 3, 4])
def test_stacks_rebuilt_by_the_replay_equal_those_that_the_game_gave(stack):
    env = atari_env("asteroids", max_frames=40, frame_stack=stack)
    job = make_job(env=env, cluster={"num_envs_per_env_runner": 2}, replay={"prioritized": False, "capacity": 48})
    runner, twin = EnvRunner(job, 0), make_source(env, 2)
    replay = ReplayBuffer(job.spec, job.config.replay, algorithm_of(job).view(), 0)
    given, keys = [reset(twin, 0).obs["obs"]], []  # with no no-ops and no sticky actions, the seed changes nothing
    for start in range(0, 64, 16):
        fragment = runner.sample()
        replay.add(fragment)
        given += [step(twin, action).obs["obs"] for action in fragment.action]
        keys += [(start // 2 + t, b) for b in range(2) for t in range(8)]

    sample = every_item(replay, draws=64)
    places = [keys[key] for key in sample.keys]
    assert {t % 11 for t, _ in places} == set(range(10))  # every step of an episode; the eleventh row is final
    for i, (t, b) in enumerate(places):
        assert np.array_equal(sample.batch.obs["obs"][i], given[t][b])
        assert np.array_equal(sample.batch.next_obs["obs"][i], given[t + min(3, 10 - t % 11)][b])


@pytest.mark.parametrize(("full", "actions"), [(False, 4), (True, 18)])
def test_the_protocol_chooses_the_action_set(full, actions):
    assert spec_of(make_source(atari_env("breakout", full_action_space=full))).actions.n == actions


def test_an_unknown_game_gets_a_suggestion():
    with pytest.raises(ConfigError, match="unknown Atari game MsPacman.\nDid you mean ms_pacman"):
        make_source(atari_env("MsPacman"))


@pytest.mark.parametrize("key", ["reward_clipping", "episodic_life", "stack_num"])
def test_kwargs_cannot_change_the_protocol(key):
    with pytest.raises(ConfigError, match=f"env.kwargs.{key} cannot be set on Atari"):
        make_source(atari_env("pong") | {"kwargs": {key: 1}})


def test_an_ale_id_under_env_gym_is_the_environment_that_gymnasium_makes():
    (part,) = spec_of(make_source({"kind": "gym", "id": "ALE/Pong-v5"})).parts
    assert part.source_shape == (210, 160, 3)
