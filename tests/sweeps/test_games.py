"""What ranks trials and members in a game whose agents compete."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny_games
from running import SMALL

from rlpipe import ConfigError, load_policy
from rlpipe.algorithms.modules import fresh_weights
from rlpipe.api import sweep
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.spec.reports import Counters, Snapshot
from rlpipe.store.checkpoints import CheckpointWriter
from rlpipe.sweeps import record
from rlpipe.sweeps.grammar import read
from rlpipe.sweeps.jobs import Jobs
from rlpipe.sweeps.stopping import EarlyStopping
from rlpipe.sweeps.tournament import play_tournament

TAG, DUEL, CREW = (["env=pettingzoo", f"env._target_=tiny_games.{name}"] for name in ("Tag", "Duel", "Crew"))
SWEEP = [*SMALL, "cluster=inline", "logger=none", "run_dir=sweep", "algorithm.gamma=0.1"]


def check(*overrides):
    return Jobs(read([*SWEEP, *overrides])).check_new()


@pytest.mark.parametrize(
    ("game", "metric", "message"),
    [
        (DUEL, "env_runners/episode_return_mean", "one run's own policies"),
        (DUEL, "evaluation/elo", "one run's own policies"),
        (DUEL, "evaluation/pool_win_rate", "one run's own policies"),
        (TAG, "policies/agent/env_runners/episode_return_mean", "one run's own policies"),
        (TAG, "policies/agents/score/mean", "unknown metric(?s:.*)policies/agent/score/mean"),
        ([*TAG, "sweep.early_stopping=true"], "policies/agent/score/mean", "during the run"),
    ],
)
def test_a_metric_that_cannot_rank_runs_is_refused(game, metric, message):
    with pytest.raises(ConfigError, match=message):
        check(*game, f"sweep.metric={metric}")


@pytest.mark.parametrize(
    ("game", "metric"),
    [
        (TAG, "policies/agent/score/mean"),
        (CREW, "policies/pilot/env_runners/episode_return_mean"),
        ([*DUEL, "evaluation.opponent=tiny_games.cheat"], "evaluation/elo"),
    ],
)
def test_a_metric_against_fixed_opponents_or_of_a_team_is_accepted(game, metric):
    assert len(check(*game, f"sweep.metric={metric}")) == 1


def test_early_stopping_takes_a_policys_evaluation_at_the_step_of_its_weights():
    metric = "policies/prey/evaluation/episode_return_mean"
    stopping = EarlyStopping(read([f"sweep.metric={metric}"]).config, grace_env_steps=100)
    rows = [("good", 100, 9), ("poor", 50, 0), ("poor", 100, 0)]
    late = {"num_env_steps_sampled_lifetime": 150}
    stops = [stopping.should_stop(Path(name), late | {"evaluation/env_steps": at, metric: x}) for name, at, x in rows]
    assert stops == [False, False, True]


def test_a_tournament_ranks_members_that_all_beat_a_random_player():
    """Each member always makes one bid, and each of them wins at least 97% of its games against chance."""
    auction = ["env=pettingzoo", "env._target_=tiny_games.Auction", "evaluation.episodes=20", "algorithm.dueling=false"]
    job = prepare(*compose([*SWEEP, *auction]), print)
    for bid in (97, 98, 99):
        Path(str(bid)).mkdir()
        writer = CheckpointWriter(replace(job, config=job.config.model_copy(update={"run_dir": str(bid)})))
        weights = fresh_weights(job)
        next(array for name, array in weights.items() if name.endswith("bias") and len(array) == 100)[bid] = 1000
        writer.save_state(Snapshot(Counters(), weights))
    members = {name: name for name in ("97", "98", "99")}
    values = play_tournament(members, np.random.default_rng(0), True, lambda: False)
    assert values == pytest.approx({"97": (1 + 0 - 2) / 4, "98": (1 + 1 - 1) / 4, "99": (1 + 2) / 4}, abs=0.08)
    assert play_tournament(members, np.random.default_rng(0), True, lambda: True) == {}


@pytest.mark.slow
def test_a_population_with_two_sides_is_ranked_by_a_tournament(capsys):
    shutil.copy(tiny_games.__file__, ".")
    rounds = ["sweep=pbt", "algorithm.lr=1e-12,1e-2", "sweep.interval_env_steps=1500", "stop.env_steps=3000"]
    sweep.start([*SWEEP, *TAG, *rounds, "evaluation.episodes=20"])
    idle, learning = record.load(Path("sweep")).trials
    assert [takeover.source for takeover in idle.takeovers] == [learning.name] and not learning.takeovers
    assert capsys.readouterr().out.count("against other members and a random player") == 2
    for agent, lamps in {"adversary_0": 3, "agent_0": 2}.items():
        assert load_policy(Path("sweep", idle.name), agent=agent).act(np.eye(lamps)).tolist() == [*range(lamps)]
