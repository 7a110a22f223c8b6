"""PPO's entropy bonus grows while the policy only avoids a penalty."""

import numpy as np
import pytest

import rlpipe
from rlpipe.algorithms.standstill import Standstill


def factors(*fragments):
    """Each fragment is 4,096 steps of one reward, the last of which may pay another and may end the episode."""
    standstill, found = Standstill(), []
    for usual, last, ends in fragments:
        found.append(standstill.observe(np.float32([usual] * 4095 + [last]), np.array([False] * 4095 + [ends])))
    return found


@pytest.mark.parametrize("cost", [0, -1e-6, -1e6])
@pytest.mark.parametrize("fall_ends", [False, True])
def test_it_doubles_after_a_penalty_and_halves_with_a_goal(cost, fall_ends):
    idle, fall, goal = (cost, cost, False), (cost, 100 * cost - 1, fall_ends), (cost, cost, True)
    prize = cost, 1, False
    assert factors(idle, fall, *[idle] * 5, goal, prize) == [1, 2, 4, 8, 16, 30, 30, 15, 7.5]


def test_it_gives_up_where_no_goal_shows():
    assert factors((0, -1, True), *[(0, 0, False)] * 60)[47:] == [30, 30, 15, 7.5, 3.75, 1.875, *[1] * 8]


def test_rewards_for_staying_alive_slight_penalties_and_dense_costs_leave_it_alone():
    assert factors((1, -100, True), (1, 1, False), (-1, -5, False), (-1, -1, False)) == [1] * 4
    assert Standstill().observe(-(np.arange(9000.0) ** 2), np.zeros(9000, bool)) == 1


@pytest.mark.slow
def test_ppo_walks_past_the_cliff():
    cliff = ["env=gym", "env.id=CliffWalking-v1", "+env.kwargs.max_episode_steps=200", "evaluation.episodes=1"]
    limits = ["stop.env_steps=200_000", "stop.eval_return=-17"]
    assert rlpipe.train(["algorithm=ppo", "cluster=inline", "logger=none", *cliff, *limits]).score.mean >= -17
