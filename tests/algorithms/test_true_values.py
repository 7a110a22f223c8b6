"""Whole runs on tiny environments, against values worked out by hand."""

import gymnasium
import numpy as np
import pytest
from running import train

import rlpipe

APEX = ["algorithm=apex_dqn", "network.hidden=[32]", "algorithm.lr=3e-3", "stop.env_steps=8000"]
R2D2 = [
    *("algorithm=r2d2", "algorithm.core_size=16", "algorithm.sequence_length=4", "algorithm.burn_in=2"),
    *("algorithm.batch_size=48", "algorithm.lr=3e-3", "stop.env_steps=14000"),
]
PPO = ["algorithm=ppo", "algorithm.lr=3e-3", "algorithm.batch_size=128", "stop.env_steps=16000"]
A2C = ["algorithm=a2c", "algorithm.lr=1e-2", "algorithm.batch_size=128", "stop.env_steps=16000"]
IMPALA = ["algorithm=impala", *A2C[1:]]
DPG = ["algorithm=apex_dpg", "network.hidden=[32,32]", "algorithm.lr=3e-3", "replay.samples_per_insert=8"]
AGENT57 = ["algorithm=agent57", *R2D2[1:], "algorithm.curious_gamma=0.5"]
APEX, R2D2 = ([*settings, "algorithm.target_update_every=20"] for settings in (APEX, R2D2))
CASES = [
    pytest.param(APEX, 1, id="apex"),
    pytest.param(R2D2, 0.02, id="r2d2-small-rewards", marks=pytest.mark.slow),  # Agent57 extends R2D2
    pytest.param(R2D2, 100, id="r2d2-large-rewards"),
    pytest.param(AGENT57, 0.02, id="agent57"),
    pytest.param(PPO, 100, id="ppo-large-rewards"),
    pytest.param(A2C, 0.02, id="a2c-small-rewards"),
    pytest.param(IMPALA, 100, id="impala"),
]


def learn(algorithm, env_id, reward, *overrides):
    env = ["env=gym", f"env.id=tiny_envs:{env_id}", f"+env.kwargs.reward={reward}"]
    shared = ["algorithm.gamma=0.8", "cluster.num_envs_per_env_runner=16"]
    result = train(*algorithm, *env, *shared, *overrides)
    return rlpipe.load_policy(result.run_dir, "latest"), gymnasium.make(f"tiny_envs:{env_id}", reward=reward)


def play(policy, env, seed=0, steps=4):
    policy.reset()
    obs, reward, values, total = env.reset(seed=seed)[0], 0.0, [], 0.0
    for _ in range(steps):
        obs, reward, terminated, _, _ = env.step(policy.act(obs, reward))
        values.append(policy.last_value)
        total += reward
        if terminated:
            break
    return values, total


@pytest.mark.parametrize(("algorithm", "reward"), CASES)
def test_values_before_a_termination(algorithm, reward):
    # One step, since longer windows would average in the exploring actions.
    window = [] if algorithm in (PPO, A2C, IMPALA) else ["algorithm.n_step=1"]
    values, total = play(*learn(algorithm, "Corridor-v0", reward, *window))
    assert total == pytest.approx(3 * reward)
    assert values == pytest.approx([2.44 * reward, 1.8 * reward, reward], rel=0.05)


@pytest.mark.parametrize(("algorithm", "reward"), CASES)
def test_a_time_limit_leaves_the_value_whole(algorithm, reward):
    # 1 / (1 - 0.8). Taking the limit for a termination would give 1 / (1 - 0.64) = 2.8.
    values, _ = play(*learn(algorithm, "Endless-v0", reward))
    assert values == pytest.approx([5 * reward] * 4, rel=0.05)


@pytest.mark.parametrize(
    ("algorithm", "right"),
    [(R2D2, [40]), ([*PPO, "algorithm.core=lru"], [40]), (APEX, range(10, 31))],
    ids=["r2d2", "ppo", "apex"],
)
def test_only_a_recurrent_algorithm_recalls_a_cue(algorithm, right):
    policy, env = learn(algorithm, "Recall-v0", 1)
    assert sum(play(policy, env, seed)[1] for seed in range(40)) in right


@pytest.mark.parametrize(
    "algorithm",
    [[*DPG, "algorithm.n_step=1", "algorithm.target_noise=0", "stop.env_steps=6000"], PPO],
    ids=["dpg", "ppo"],
)
def test_continuous_actions_hit_a_point_inside_bounds_that_are_not_centred(algorithm):
    policy, env = learn(algorithm, "Aim-v0", 10)
    values, totals = zip(*(play(policy, env, seed) for seed in range(10)), strict=True)
    assert min(totals) > 19
    if algorithm is not PPO:  # whose values are those of its noisy policy
        assert np.mean(values, 0) == pytest.approx([18, 10], rel=0.05)


def test_sac_holds_its_entropy_and_hits_the_point():
    env = ["env=gym", "env.id=tiny_envs:Aim-v0", "+env.kwargs.reward=10", "algorithm.gamma=0.8"]
    result = train("algorithm=sac", *DPG[1:], *env, "algorithm.lr=1e-2", "stop.env_steps=12000")
    policy, aim = rlpipe.load_policy(result.run_dir, "latest"), gymnasium.make("tiny_envs:Aim-v0", reward=10)
    assert min(play(policy, aim, seed)[1] for seed in range(10)) > 19
    assert result.metrics["learners/entropy"] == pytest.approx(-aim.action_space.shape[0], rel=0.3)
