"""`experiment=few_steps`, and the slow simulators that get it without being asked."""

import dataclasses

import pytest

from rlpipe.acting import check
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.spec.errors import ConfigError

CUE = ["env=gym", "env._target_=small.Cue"]
FILES = {}


def config_of(*overrides, warn=print):
    return prepare(*compose(["logger=none", *overrides], files=FILES), warn).config


def sizes_of(config):
    cluster, replay = config.cluster, config.replay
    copies = cluster.num_envs_per_env_runner, cluster.rollout_fragment_length
    ratios = replay.samples_per_insert, replay.max_samples_per_insert
    return *copies, replay.learning_starts, *ratios, config.evaluation.episodes


@pytest.mark.parametrize(
    "settings", ["algorithm=r2d2", "algorithm=sac env=pendulum", "algorithm=apex_dpg env=pendulum"]
)
def test_the_recipe_composes_with_any_algorithm_that_has_a_replay_and_follows_the_budget(settings):
    config = config_of("experiment=few_steps", "stop.env_steps=4000", *settings.split())
    assert sizes_of(config) == (4, 4, 400, 128, None, 64) and config.cluster.num_env_runners == 1


def test_the_recipe_explores_briefly_under_any_budget():
    config = config_of("experiment=few_steps", *CUE)
    assert (config.algorithm["epsilon_base"], config.replay.learning_starts) == ([[0, 1], [10_000, 0.4]], 500)


def test_sac_gets_values_of_its_own_unless_the_user_has_set_them():
    config = config_of("experiment=few_steps", "algorithm=sac", "env=pendulum", "algorithm.tau=0.02")
    assert (config.network.hidden, config.algorithm["n_step"], config.algorithm["tau"]) == ([256, 256], 1, 0.02)
    other = config_of("experiment=few_steps", "algorithm=apex_dpg", "env=pendulum")
    assert (other.network.hidden, other.algorithm["n_step"]) == (None, 3)


@pytest.mark.parametrize(("budget", "warm_up"), [(None, 500), (8000, 500), (40_000, 2000), (500_000, 5000)])
def test_sacs_warm_up_grows_only_with_a_budget_that_the_user_has_given(budget, warm_up):
    words = ["experiment=few_steps", "algorithm=sac", "env=pendulum", *[f"stop.env_steps={budget}"] * bool(budget)]
    assert config_of(*words).replay.learning_starts == warm_up


def test_the_recipe_refuses_an_on_policy_algorithm():
    with pytest.raises(ConfigError, match=r"off-policy algorithms, and PPO is not one.\nUse algorithm=apex_dqn"):
        config_of("experiment=few_steps", "algorithm=ppo")


@pytest.mark.parametrize(
    ("overrides", "step_s", "cpu_s", "sizes"),
    [
        ("", 0.05, 0, (4, 4, 500, 4, 1024, 20)),
        ("", 0.05, 0.05, (4, 4, 500, 4, 1024, 5)),
        ("", 0.01, 0.01, (4, 4, 500, 4, 1024, 10)),
        ("", 0.004, 0.004, (16, 32, 2000, 4, None, 20)),
        ("cluster=inline", 0.01, 0.01, (32, 32, 2000, 4, None, 20)),
        ("replay.max_samples_per_insert=64", 0.05, 0, (4, 4, 500, 4, 64, 20)),
        ("cluster=inline stop.env_steps=3000", 0.05, 0, (4, 4, 300, 128, None, 20)),
        ("replay.samples_per_insert=4 cluster.num_envs_per_env_runner=32", 0.05, 0, (32, 4, 500, 4, None, 20)),
        ("cluster.fit_to_env=false", 0.05, 0, (32, 32, 2000, 4, None, 20)),
        ("algorithm=ppo", 0.05, 0, (32, 32, 2000, 4, None, 20)),
    ],
)
def test_a_slow_simulator_gets_the_recipe_in_the_place_of_the_defaults(overrides, step_s, cpu_s, sizes, monkeypatch):
    def slow(env, *_):
        return dataclasses.replace(check.describe(env), step_s=step_s, step_cpu_s=cpu_s)

    monkeypatch.setattr(check, "check", slow)
    warnings = []
    assert sizes_of(config_of(*CUE, *overrides.split(), warn=warnings.append)) == sizes
    assert any("as experiment=few_steps does" in line for line in warnings) == (sizes[1] == 4)
