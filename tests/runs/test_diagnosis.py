import re

import numpy as np
import pytest
from builders import make_experiment
from running import train

from rlpipe.runtime.decisions import Decisions
from rlpipe.runtime.diagnosis import Diagnosis
from rlpipe.spec.metrics import SCORES, Tally
from rlpipe.spec.reports import Counters, Evaluation, Progress, Snapshot

CHANCE, LEARNT = np.linspace(10, 30, 20).tolist(), np.linspace(100, 500, 100).tolist()


def diagnosis_after(*returns, length=20, **settings):
    diagnosis = Diagnosis(make_experiment(**settings), is_new=True)
    for these in returns:
        diagnosis.add_progress(Progress(Counters(), Tally(returns=these, lengths=[length] * len(these)), {}))
    return diagnosis


@pytest.mark.parametrize(
    ("training", "score", "others", "sign"),
    [
        ([CHANCE, LEARNT], 500, {}, None),
        ([CHANCE, LEARNT], 500, {"action_share": 1.0}, None),  # one action may be the best one
        ([[-200.0] * 50], -200, {}, "all have returned -200. Try algorithm.epsilon_base"),
        ([CHANCE, LEARNT], 40, {}, "scores at most 40, and the exploring one 300"),
        ([CHANCE, [9.0, 11] * 50], 9.5, {"action_share": 1.0}, "collapsed to one action"),
        ([CHANCE, LEARNT], 500, {"num_cut": 3}, "3 of 4 evaluation episodes were cut"),
    ],
)
def test_each_sign_gets_one_line_and_a_healthy_run_none(training, score, others, sign):
    evaluation = Evaluation([score] * 4, [1] * 4, **others)
    lines = diagnosis_after(*training).warnings(evaluation, score, Counters(env_steps=10**5), is_last=True)
    assert [sign in line for line in lines] == [True] * bool(sign)


def test_while_a_run_goes_on_a_sign_is_told_once_it_has_lasted_and_once_only():
    diagnosis, evaluation = diagnosis_after([0.0] * 50), Evaluation([0.0], [1])
    told = [len(diagnosis.warnings(evaluation, 0, Counters(env_steps=10**5), is_last=n == 11)) for n in range(12)]
    assert told == [0] * 9 + [1, 0, 0]


@pytest.mark.parametrize(
    ("factor", "last_score", "goal", "is_told"),
    [(30, 0, None, True), (30, 0, 0.9, True), (30, 0, 0, False), (30, 0.9, None, False), (2, 0, None, False)],
)
def test_a_policy_that_only_avoids_a_penalty_is_reported_unless_it_gets_further(factor, last_score, goal, is_told):
    diagnosis, tally = diagnosis_after([-1.0, 0.0] * 20, stop={"eval_return": goal}), Tally()
    tally.add("exploration/entropy_factor", factor)
    diagnosis.add_progress(Progress(Counters(), tally, {}))
    assert diagnosis.warnings(Evaluation([0.0], [1]), 0, Counters(env_steps=10**5), is_last=False) == []
    lines = diagnosis.warnings(Evaluation([last_score], [1]), last_score, Counters(env_steps=10**6), is_last=True)
    assert ["only to avoid a penalty" in line for line in lines] == [True] * is_told


def reviewed(score, chance, updates=5000, env_steps=10**5, **settings):
    """The lines for a run whose training went from `CHANCE` to `LEARNT`, and the episodes of any random play."""
    scores = dict(zip(SCORES, (score, score - 2, score + 2, 20), strict=True))
    last = Snapshot(Counters(20.0, env_steps, updates=updates), {})
    lines, requests = [], []

    def review():
        lines.extend((yield from diagnosis_after(CHANCE, LEARNT, **settings).review(last, scores)))

    decisions = Decisions(requests.append)
    decisions.begin(review())
    if requests:
        decisions.go_on(Evaluation([chance - 6, chance + 6] * 10, [1] * 20))
    return lines, [request.episodes for request in requests if request.at_random]


HELD_OUT = {"evaluation": {"env": {"kwargs": {"length": 3}}}}


@pytest.mark.parametrize(
    ("score", "chance", "others", "sign", "plays"),
    [
        (400, 20, {}, None, False),
        (400, 20, {"updates": 100}, None, False),
        (28, 20, {}, None, True),
        (22, 20, {}, "not clearly beaten random play: its score is 22, and a random policy's is 20", True),
        (9, 20, {"updates": 100}, "only 100 updates in 100,000 env steps, too few", True),
        (9, 20, {"updates": 0, "env_steps": 500}, None, False),
        (9, 20, {"updates": 0, "env_steps": 50, "stop": {"time_s": 20}}, "a lower replay.learning_starts", False),
        (9, 20, {"evaluation": {"metric": "success_rate"}}, None, False),
        (280, 20, HELD_OUT, None, False),
        (60, 20, HELD_OUT, "the held-out score is 60, far below the 300 of training", True),
        (60, -200, HELD_OUT, None, True),  # it has gained as much there as in training
    ],
)
def test_the_end_of_a_run_is_compared_with_chance_and_with_training(score, chance, others, sign, plays):
    lines, played = reviewed(score, chance, **others)
    assert [sign in line for line in lines] == [True] * bool(sign) and played == [20] * plays


def test_random_play_takes_at_most_a_tenth_of_the_steps_that_the_run_had():
    assert reviewed(28, 20, length=1000, evaluation={"episodes": 4})[1] == [10]


def test_a_run_that_cannot_learn_is_told_what_a_random_policy_scores(capsys):
    train("env=gym", "env._target_=small.Cue", "stop.env_steps=2000", "evaluation.episodes=64", "evaluation.epsilon=1")
    found = re.search(r"its score is ([\d.]+), and a random policy's is ([\d.]+)\.", capsys.readouterr().err)
    assert list(map(float, found.groups())) == pytest.approx([5, 5], abs=0.6)
