import numpy as np
import pytest
from builders import make_experiment

from rlpipe.runtime.diagnosis import Diagnosis
from rlpipe.spec.metrics import Tally
from rlpipe.spec.reports import Counters, Evaluation, Progress

CHANCE, LEARNT = np.linspace(10, 30, 20).tolist(), np.linspace(100, 500, 100).tolist()


def diagnosis_after(*returns):
    diagnosis = Diagnosis(make_experiment(), is_new=True)
    for these in returns:
        diagnosis.add_progress(Progress(Counters(), Tally(returns=these), {}))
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
