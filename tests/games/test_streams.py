"""Each agent's turns, as the rows that the replay gets."""

import numpy as np
import pytest
from builders import PPO, make_job

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.config.teams import are_opposed


def runner_of(name, kwargs=None, **changes):
    env = {"kind": "pettingzoo", "id": None, "_target_": f"tiny_games.{name}", "kwargs": kwargs or {}}
    cluster = {"num_envs_per_env_runner": make_job(env=env).lineup.size(), "rollout_fragment_length": 7}
    return EnvRunner(make_job(env=env, cluster=cluster, **changes), 0)


def episodes_in(fragments):
    """The whole ones, each as its rows of (seat, time, reward, terminated) and its last observation."""
    column = lambda read: np.concatenate([read(fragment) for fragment in fragments]).swapaxes(0, 1).tolist()  # noqa: E731
    found = []
    for stream in zip(
        *map(
            column,
            [lambda f: f.obs["obs"], lambda f: f.reward, lambda f: f.terminated, lambda f: f.final, lambda f: f.first],
        ),
        strict=True,
    ):
        rows = []
        for obs, reward, terminated, final, first in zip(*stream, strict=True):
            assert first == (not rows)
            if not final:
                rows.append((*obs, reward, terminated))
            elif rows:
                found.append((*rows, tuple(obs)))
                rows = []
    return found


def test_a_reward_from_the_opponents_move_counts_and_the_loser_sees_the_end():
    runner = runner_of("Script")
    first_seat = ((0, 0, 1 - 20, False), (0, 2, 3, True), (0, 3))
    second_seat = ((1, 1, 2 - 30, True), (1, 3))
    assert set(episodes_in([runner.sample() for _ in range(6)])) == {first_seat, second_seat}


def test_an_agent_that_leaves_stops_acting_and_its_successor_has_a_stream_of_its_own():
    runner = runner_of("Relay")
    fragments = [runner.sample() for _ in range(6)]
    assert set(episodes_in(fragments)) == {
        (*((0, t, 1, False) for t in range(4)), (0, 4)),
        ((1, 0, 2, False), (1, 1, 2, True), (1, 2)),
        ((2, 2, 3, False), (2, 3, 3, False), (2, 4)),
    }
    means = fragments[1].tally.means()
    assert means["env_runners/episode_return_mean"] == 4 + 4 + 6
    assert [means[f"env_runners/agent_return_mean/{agent}"] for agent in ("stays", "early", "late")] == [4, 4, 6]


def test_ppos_returns_follow_each_agents_own_turns():
    fragment = runner_of("Script", algorithm=PPO | {"gae_lambda": 1.0}).sample()
    at_start = (fragment.obs["obs"][:5] == 0).all(-1) & ~fragment.final[:5]
    returns = fragment.notes["return"][:5]
    assert at_start.any() and returns[at_start] == pytest.approx(-19 + 0.5 * 3)


def test_an_agent_with_more_turns_does_not_fall_ever_further_behind():
    runner = runner_of("Errand")
    fragments = [runner.sample() for _ in range(200)]
    played = sum(fragment.tally.episodes for fragment in fragments)
    assert played > 50 and len(episodes_in(fragments)) >= 2 * (played - 8)


def test_a_game_that_raises_is_cut_where_each_agent_last_was():
    runner = runner_of("Script", {"crash_in": 2})
    fragments = [runner.sample() for _ in range(6)]
    assert sum(fragment.tally.counts.get("env_runners/num_env_restarts", 0) for fragment in fragments) > 0
    assert {episode[-1] for episode in episodes_in(fragments)} == {(0, 3), (1, 3)}


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([[1, -1], [0, 0]], True),
        ([[1, 0], [0, 1], [1, 0], [0, 1], [0, 0]] * 2, True),
        ([[1, 0], [0, 1], [0, 0], [0, 0], [0, 0]] * 2, None),
        ([[-3, -3], [-5, -5]], False),
        ([[1, 2], [2, 3], [0, 1], [4, 4], [1, 1]] * 2, False),
        ([[0, 0]] * 40, None),
        ([[1, 0]], None),
    ],
)
def test_random_play_tells_rivals_from_a_team(returns, expected):
    assert are_opposed(np.array(returns, float)) is expected
