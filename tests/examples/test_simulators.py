"""The examples of a batched simulator and of two teams learn, with the commands that their files give."""

import shlex
from pathlib import Path

import pytest

import rlpipe

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def train(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)

    def train(example, *overrides):
        (command,) = [line for line in (EXAMPLES / example).read_text().splitlines() if line.startswith("rlpipe ")]
        return rlpipe.train([*shlex.split(command)[1:], "cluster=inline", "logger=none", *overrides], quiet=True)

    return train


@pytest.mark.parametrize(("example", "shortest", "longest"), [("pucks.py", 1, 50), ("hunt.py", 20, 20)])
def test_the_example_runs(train, example, shortest, longest):
    result = train(example, "stop.env_steps=1", "algorithm.num_epochs=1", "evaluation.episodes=2")
    assert (
        shortest <= result.metrics["evaluation/episode_len_mean"] <= longest and result.metrics["num_updates_lifetime"]
    )


@pytest.mark.slow
def test_the_pucks_reach_their_goals(train):
    result = train("pucks.py", "stop.env_steps=5e5")
    assert result.metrics["evaluation/success_rate"] > 0.9 and result.score.mean > -8


@pytest.mark.slow
def test_both_teams_of_the_hunt_beat_random_players(train):
    """At random, the hounds earn about 5 together, and the hare loses about 2.4."""
    result = train("hunt.py", "stop.env_steps=6e4")
    assert result.metrics["policies/hounds/score/low"] > 6 and result.metrics["policies/hare/score/low"] > -1.5
    assert rlpipe.load_policy(result.run_dir, agent="hound_1").act([3]) in (-1, 0, 1)
