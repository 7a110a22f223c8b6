"""The pool, ratings and the choice of the best policy, and whole runs on games."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tiny_games
from running import COMMAND, rows_of, train

import rlpipe
from rlpipe.acting.ratings import performance_rating
from rlpipe.cli.commands.eval import main as score
from rlpipe.cli.commands.export import main as export
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.config.resume import resumed_job
from rlpipe.report.page import make_report
from rlpipe.report.runs import load_runs
from rlpipe.spec.rivals import Rival, joined
from rlpipe.store.checkpoints import load_checkpoint
from rlpipe.store.states import newest_state

NIM = ["env=pettingzoo", "env._target_=nim.Nim", "evaluation.every_env_steps=300", "evaluation.episodes=8"]


@pytest.fixture(autouse=True)
def _users_modules():
    shutil.copy(Path(__file__).parents[2] / "examples" / "nim.py", ".")
    shutil.copy(tiny_games.__file__, ".")


def command(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ratings():
    # With the one more draw: 7.5 of 10 points, which is odds of 3 to 1.
    assert performance_rating([0] * 9, [1] * 7 + [0] * 2) == pytest.approx(190.85, abs=0.01)
    assert performance_rating([100] * 4, [0.5] * 4) == pytest.approx(100, abs=0.01)


def test_the_pool_is_bounded_and_spans_the_run():
    pool = ()
    for env_steps in range(1, 17):
        pool = joined(pool, Rival(env_steps, 0.0, {}), 4)
    steps = [rival.env_steps for rival in pool]
    assert len(steps) == 4 and steps[-1] == 16 and max(np.diff([0, *steps])) <= 6
    assert joined((), Rival(1, 0.0, {}), 0) == ()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["apex_dqn", "r2d2", "ppo"])
def test_self_play_learns_nim(algorithm):
    """The quick tests learn Nim too: with PPO on Ray, and with Ape-X through Redis."""
    settings = {
        "algorithm": algorithm,
        "cluster": "inline",
        "logger": "none",
        "env": "pettingzoo",
        "env._target_": "nim.Nim",
    }
    settings |= {
        "stop.env_steps": 30_000,
        "evaluation.every_env_steps": 6000,
        "network.hidden": [32],
        "algorithm.lr": 3e-3,
    }
    settings |= {"cluster.num_envs_per_env_runner": 32, "cluster.rollout_fragment_length": 16}
    # A random opponent hardly punishes a poor opening, so it cannot pick the policy that knows one.
    policy = rlpipe.load_policy(rlpipe.train(settings, quiet=True).run_dir, "latest")
    moves = []
    for stones in (13, 14, 15) if algorithm == "r2d2" else (2, 3, 5, 6, 7, 9, 10, 11):
        policy.reset()
        moves.append((stones - policy.act({"stones": stones, "action_mask": np.arange(3) < stones})) % 4)
    assert not any(moves)


def test_a_run_keeps_its_pool_and_is_scored_filmed_exported_and_drawn():
    run_dir = str(train(*NIM, "env.pool_size=3").run_dir)
    evaluations, saved = rows_of(run_dir, "evaluations"), load_checkpoint(run_dir, "latest")
    assert saved.config["env"]["self_play"] is True
    assert all(
        row["win_rate"] + row["loss_rate"] == 1 and row["mean"] == 2 * row["win_rate"] - 1 for row in evaluations
    )
    assert ["pool_win_rate" in row for row in evaluations[:2]] == [False, True]
    assert load_checkpoint(run_dir).elo == max(row["elo"] for row in evaluations)
    ratings = {row["env_steps"]: row["elo"] for row in evaluations}
    assert len(saved.snapshot.pool) == 3 and all(r.elo == ratings[r.env_steps] for r in saved.snapshot.pool)

    assert saved.snapshot.pool[-1].env_steps == evaluations[-1]["env_steps"]

    rlpipe.resume(run_dir, ["stop.env_steps=1700"], quiet=True)
    assert "pool_win_rate" in rows_of(run_dir, "evaluations")[len(evaluations)]

    scored = json.loads(command("eval", run_dir, "evaluation.opponent=nim.perfect", "--json", "--video=game.gif"))
    assert scored["agent_returns"].keys() == {"first", "second"} and scored["loss_rate"] > 0
    assert scored["video"]["whole"] and abs(scored["video"]["return"]) == 1 and 4 <= scored["video"]["length"] <= 15
    assert {"elo.svg", "wins.svg"} <= {name.rpartition("-")[2] for name in make_report(load_runs([run_dir])[0]).files}

    import minari

    export([run_dir, "--format=minari", "--out=games", "--episodes=4"])
    episodes = list(minari.MinariDataset(Path("games/data")))
    assert len(episodes) == 4 and all(abs(e.rewards.sum()) == 1 and e.terminations[-1] for e in episodes)
    assert all(e.observations["stones"][-1] == 0 for e in episodes)

    rival = train(*NIM, f"evaluation.opponent={run_dir}", "stop.env_steps=400").run_dir
    assert not any("pool_win_rate" in row for row in rows_of(rival, "evaluations"))


def test_the_pool_keeps_its_members_and_drops_their_ratings_when_the_game_changes():
    run_dir = str(train(*NIM, "stop.env_steps=400").run_dir)
    for overrides, is_rated in [([], True), (["+env.kwargs.render_mode=rgb_array"], False)]:
        pool = newest_state(resumed_job(run_dir, overrides), pytest.fail).pool
        assert pool and all((rival.elo is not None) == is_rated for rival in pool)


def test_two_greedy_runs_play_more_than_one_game_from_each_seat(capsys):
    run_dir = train("env=pettingzoo", "env.id=classic/tictactoe_v3", "stop.env_steps=300").run_dir
    score([str(run_dir), f"evaluation.opponent={run_dir}", "--json", "--episodes=60"])
    scored = json.loads(capsys.readouterr().out)
    assert len(set(scored["returns"][::2])) > 1


@pytest.mark.parametrize(
    ("game", "overrides", "expected"),
    [
        ("tictactoe_v3", [], ("mlp", None, [256, 256])),
        ("tictactoe_v3", ["network=small_cnn"], ("small_cnn", None, None)),
        ("connect_four_v3", ["network.hidden=[]"], ("auto", [(128, 4, 1)], [])),
        ("connect_four_v3", ["network.conv_filters=[[8,2,1]]"], ("auto", [(8, 2, 1)], None)),
    ],
)
def test_the_network_suits_the_board_and_keeps_what_was_asked_for(game, overrides, expected):
    job = prepare(*compose(["env=pettingzoo", f"env.id=classic/{game}", *overrides]), print, on_this_machine=False)
    assert (job.config.network.encoder, job.config.network.conv_filters, job.config.network.hidden) == expected


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ([], "only after 50 turns, which algorithm.gamma=0.9 hardly sees. Try algorithm.gamma=0.98"),
        (["algorithm.gamma=0.98"], None),
    ],
)
def test_a_reward_beyond_the_horizon_is_warned_of(overrides, warning):
    said = []
    prepare(
        *compose(["env=pettingzoo", "env._target_=tiny_games.Marathon", *overrides]), said.append, on_this_machine=False
    )
    assert [warning in text for text in said] == [True] * bool(warning)


def test_without_self_play_two_rivals_are_each_scored_against_chance_and_not_by_their_sum():
    marathon = ["env=pettingzoo", "env._target_=tiny_games.Marathon", "algorithm.gamma=0.98", "env.self_play=false"]
    assert prepare(*compose(marathon), pytest.fail, on_this_machine=False).config.env.teams == [["a"], ["b"]]


def test_agent57_plays_a_game():
    result = train(*NIM, "algorithm=agent57", "replay.samples_per_insert=0.5", "stop.env_steps=700")
    assert result.metrics["num_updates_lifetime"] > 0


def test_a_team_obeys_the_masks_in_its_infos_and_is_scored_as_a_whole_and_by_agent():
    result = rlpipe.train(
        {"cluster": "inline", "logger": "none", "stop.env_steps": 500}, env=tiny_games.Gates, quiet=True
    )
    row = rows_of(result.run_dir)[-1]
    assert [row[f"evaluation/{name}"] for name in ("episode_return_mean", "agent_return_mean/1")] == [2, 1]
    assert "evaluation/elo" not in row and "env_runners/num_env_restarts" not in row


@pytest.mark.slow
def test_self_play_on_ray_with_a_function_as_the_opponent():
    settings = {"logger": "none", "env": "pettingzoo", "env._target_": "nim.Nim", "algorithm": "ppo"}
    settings |= {"stop.env_steps": 30_000, "evaluation.every_env_steps": 3000, "evaluation.opponent": lambda obs: 1}
    run_dir = rlpipe.train(settings, quiet=True).run_dir
    assert rows_of(run_dir, "evaluations")[-1]["win_rate"] > 0.5 and load_checkpoint(run_dir, "latest").snapshot.pool
    # Only a game against the pool gives the policy's seats a sum other than 0.
    assert any(row["env_runners/episode_return_mean"] for row in rows_of(run_dir))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["env._target_=tiny_games.Relay", "+env.kwargs.odd_one=late", "env.policies=shared"],
            "stays and late.*action spaces differ",
        ),
        (["env._target_=tiny_games.Relay", "env.self_play=true"], "is for two players"),
        (["env._target_=tiny_games.Relay", "evaluation.opponent=nim.perfect"], "games whose players compete"),
        (["env._target_=nim.Nim", "evaluation.opponent=nim.prefect"], "does not import"),
        (["env.id=classic/connect_for_v3"], "unknown PettingZoo environment"),
        ([], "needs an id"),
    ],
)
def test_bad_input_is_refused(overrides, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        train("env=pettingzoo", *overrides)


def test_an_opponent_of_other_spaces_or_with_illegal_moves_is_named():
    cartpole = train("stop.env_steps=100").run_dir
    with pytest.raises(rlpipe.ConfigError, match="trained on other spaces"):
        train(*NIM, f"evaluation.opponent={cartpole}")
    with pytest.raises(rlpipe.RunError, match=r"tiny_games\.cheat gave 7"):
        train(*NIM, "evaluation.opponent=tiny_games.cheat")
