import json
import subprocess

import pytest
from builders import make_experiment
from running import COMMAND, PATIENCE_S, SMALL

import rlpipe
from rlpipe.compat import machine
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.config.sizing import Costs, plan

COSTS = Costs(runner_s=4.0, learner_s=1.0, fragment_bytes=10, replay_bytes=0, weight_bytes=160)


@pytest.mark.parametrize(
    ("runners", "learners", "cores", "ratio", "rate", "bottleneck"),
    [
        (2, 1, 99, 1, 0.5, "the env runners"),
        (16, 2, 99, 1, 2, "the learners"),
        (16, 2, 99, None, 4, "the env runners"),
        (16, 2, 5, 1, 1, "the cores"),
    ],
)
def test_the_slowest_side_sets_the_rate(runners, learners, cores, ratio, rate, bottleneck):
    cluster = {"runtime": "ray", "num_env_runners": runners, "num_learners": learners, "weight_sync_steps": 16}
    found = plan(make_experiment(cluster=cluster, replay={"samples_per_insert": ratio}), COSTS, cores)
    assert (found.steps_per_s, found.bottleneck) == (pytest.approx(rate, rel=1e-3), bottleneck)
    assert found.runners_per_learner == pytest.approx(4, rel=1e-3)
    assert found.experience_bytes_per_s == found.weight_bytes_per_s == pytest.approx(10 * rate, rel=1e-3)


def test_a_run_too_large_for_this_machine_is_planned_and_nothing_is_left(tmp_path):
    sizes = ["cluster=existing", "cluster.num_env_runners=360", "cluster.num_learners=4", "replay.capacity=1e10"]
    sizes += ["stop.updates=3"]  # a budget must not end the measurement
    output = subprocess.check_output([*COMMAND, "plan", *SMALL, *sizes, "--seconds=0.2", "--json"], timeout=PATIENCE_S)
    result = json.loads(output)
    assert result["replay_bytes"] == pytest.approx(55e10, rel=0.1)  # CartPole's rows take 55 bytes
    assert result["time_s"] == pytest.approx(1500 / result["steps_per_s"])
    assert not list(tmp_path.iterdir())


def test_a_profile_accounts_for_all_of_each_workers_time(capsys):
    row = rlpipe.train([*SMALL, "cluster=inline", "logger=none", "profile=true"]).metrics
    shares = {name: share for name, share in row.items() if name.startswith("profile/")}
    runners = sum(share for name, share in shares.items() if "/env_runners/" in name)
    assert (runners, sum(shares.values()) - runners) == pytest.approx((1, 1))
    assert shares["profile/learner/update"] > 0 and shares["profile/env_runners/environment"] > 0
    assert "replay/sample" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "alone", "threads"),
    [("seed=0", True, 2), ("seed=0", False, 1), ("algorithm=r2d2", True, 2), ("cluster.cpu_graphs=false", True, 1)],
)
def test_only_threads_that_sleep_share_the_runners_cores(override, alone, threads, monkeypatch):
    monkeypatch.setattr(machine, "num_cores", lambda: 2)
    assert prepare(*compose([override]), print, alone=alone).config.cluster.num_threads_per_learner == threads


@pytest.mark.parametrize("override", ["transport=redis", "cluster.num_gpus_per_env_runner=0.5", "algorithm=rllib_dqn"])
def test_central_inference_refuses_runners_that_act_for_themselves(override):
    with pytest.raises(rlpipe.ConfigError, match="cluster.inference"):
        prepare(*compose(["cluster.inference=central", override]), print)
