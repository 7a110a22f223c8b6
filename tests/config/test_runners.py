"""The number of runners that `auto` gives, for environments whose steps cost little or much CPU time."""

import dataclasses

import pytest

from rlpipe.acting import check
from rlpipe.compat import machine
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare

BUSY = "env=gym env.id=Acrobot-v1"


@pytest.mark.parametrize(
    ("overrides", "runners", "copies"),
    [
        (BUSY, 2, 16),
        (f"{BUSY} replay.samples_per_insert=4000", 1, 32),  # the learner is the slower side
        (f"{BUSY} cluster.num_env_runners=1", 1, 32),
        (f"{BUSY} cluster.num_envs_per_env_runner=6", 1, 6),
        (f"{BUSY} cluster.fit_to_env=false", 1, 32),
        ("env=cartpole", 1, 32),  # a batched simulator
    ],
)
def test_dear_steps_are_shared_among_more_runners_unless_the_user_has_chosen(monkeypatch, overrides, runners, copies):
    def takes_2_ms(env, *_):
        return dataclasses.replace(check.describe(env), step_s=0.002, step_cpu_s=0.002)

    monkeypatch.setattr(check, "check", takes_2_ms)
    monkeypatch.setattr(machine, "num_cores", lambda: 2)
    cluster = prepare(*compose([*overrides.split(), "logger=none"]), print).config.cluster
    assert (cluster.num_env_runners, cluster.num_envs_per_env_runner) == (runners, copies)
