"""`traceable`: kept promises are replayed, and broken ones are caught and cost only speed."""

import numpy as np
import pytest
import torch
from builders import agent_of, gym_env, make_job

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of, can_record, make_module
from rlpipe.engine import formulas, lowering, tracing
from rlpipe.learning.cpu_learner import CpuLearner
from rlpipe.learning.feeds import make_feed
from rlpipe.learning.learner import Learner
from rlpipe.spec.group import Group
from rlpipe.spec.metrics import Tally

UPDATES = 30


def job_of(algorithm="Weighed", network=None, **settings):
    return make_job(
        algorithm={"_target_": f"own_parts.{algorithm}"} | settings,
        network={"_target_": f"own_parts.{network}"} if network else {},
        env=gym_env("CartPole-v1"),
        cluster={"num_envs_per_env_runner": 4},
    )


def trained(job, kind, **options):
    algorithm, runner, tally = algorithm_of(job), EnvRunner(job, 0), Tally()
    feed, learner = make_feed(algorithm, job.config, Group(), 0), kind(algorithm, 0, **options)
    for _ in range(3):
        feed.add(runner.sample(), lag=0)
    torch.manual_seed(0)
    for update in range(UPDATES):
        algorithm.run_clock.set(10 * update, update)
        learner.submit(feed.sample(), tally)
    learner.flush(tally)
    return learner, tally


def warnings_of_a_right_run(job, **options):
    (fast, tally), (plain, expected) = trained(job, CpuLearner, **options), trained(job, Learner)
    assert tally.means() == pytest.approx(expected.means(), rel=1e-4)
    for name, array in plain.get_weights().items():
        np.testing.assert_allclose(fast.get_weights()[name], array, rtol=1e-3, atol=1e-5, err_msg=name)
    return tally.warnings


@pytest.mark.parametrize(
    ("algorithm", "network", "recorded"),
    [("Weighed", None, True), ("Quiet", None, False), ("Weighed", "Normalising", True), ("Weighed", "Unsworn", False)],
)
def test_every_class_must_say_it_for_itself(algorithm, network, recorded):
    job = job_of(algorithm, network)
    made = algorithm_of(job)
    assert can_record(made, make_module(made), job.config, "cpu") == recorded


@pytest.mark.parametrize(
    "job",
    [
        job_of(weight=[[0, 1], [200, 5]], advantage_learning=[[100, 0], [200, 0.5]], huber_delta=[[0, 2], [99, 0.1]]),
        job_of("ByTheClock"),
        job_of(network="Normalising"),
    ],
    ids=["schedules", "the clock", "buffers and dropout"],
)
def test_a_replay_follows_what_the_eager_update_would(job, monkeypatch):
    replays, replay = [], CpuLearner._replay
    monkeypatch.setattr(CpuLearner, "_replay", lambda *arguments: replays.append(1) or replay(*arguments))
    assert warnings_of_a_right_run(job) == []
    assert len(replays) >= UPDATES - 2


@pytest.mark.parametrize(
    ("algorithm", "cause"),
    [
        ("ReadsAValue", "reads a tensor's value in Python (bool)"),
        ("ReadsThroughNumPy", "reads a tensor's value in Python (numpy)"),
        ("BranchesOnTheClock", "reads a tensor's value in Python (bool)"),
        ("Selects", "shape depends on values"),
        ("Counts", "changes calls in Python"),
        ("CountsInAGlobal", "changes SEEN in Python"),
        *(
            (f"CountsIn{kind}", "changes helper in Python")
            for kind in ("AHelper", "AnObject", "AClosure", "AGenerator")
        ),
        ("Draws", "changes random in Python"),
        ("Periodic", "changes UPDATES in Python"),
        ("ChangesBetweenUpdates", "changes factor in Python"),
        ("ReplacesMemory", "new memory, as `.data = ...` does"),
    ],
)
def test_a_loss_that_decides_in_python_is_named_and_trains_as_if_it_had_promised_nothing(algorithm, cause):
    (warning,) = warnings_of_a_right_run(job_of(algorithm))
    assert warning.startswith(algorithm) and "`traceable = True`" in warning and cause in warning


def test_a_change_that_shows_nowhere_else_is_found_by_the_next_eager_update(monkeypatch):
    monkeypatch.setattr(tracing, "CHECK_EVERY", 8)
    learner, tally = trained(job := job_of("ReadsOutside"), CpuLearner)
    feed = make_feed(learner.algorithm, job.config, Group(), 0)
    feed.add(EnvRunner(job, 0).sample(), lag=0)
    monkeypatch.setenv("WEIGHT", "2")
    assert not tally.warnings
    for _ in range(8):
        learner.submit(feed.sample(), tally := Tally())
    learner.flush(tally)
    assert tally.means()["learners/weight"] == 2 and "loss differs from the recorded one" in tally.warnings[0]


def test_a_network_that_decides_in_python_acts_eagerly_in_a_runner():
    job = job_of(network="Fickle")
    fragment, eager = EnvRunner(job, 0).sample(), EnvRunner(job, 0)
    agent_of(eager).recorded = None
    np.testing.assert_equal(fragment.arrays(), eager.sample().arrays())
    assert "Fickle" in fragment.tally.warnings[0] and "`traceable = True`" in fragment.tally.warnings[0]


def test_a_loss_with_no_metrics_and_no_priorities_is_recorded():
    assert warnings_of_a_right_run(job := job_of("Unmeasured")) == []
    assert trained(job, CpuLearner)[0]._recordings


def test_a_wrong_native_kernel_is_noticed_before_it_changes_a_weight(monkeypatch):
    monkeypatch.setitem(formulas.ARITHMETIC, "threshold_backward", lambda grad, x, threshold: 2 * grad)
    monkeypatch.setattr(lowering, "_TAKE_ACTIVATIONS", set())
    (warning,) = warnings_of_a_right_run(job_of())
    assert "native kernels give another gradient of " in warning


def passes_check(tracer, checks, eager, replayed, in_torch):
    return tracer.check(checks, *(lambda each=each: each for each in (eager, replayed, in_torch)))


def test_a_choice_that_rounding_has_flipped_is_no_decision_in_python():
    tracer, checks = tracing.Tracer(algorithm_of(job_of()), []), tracing.Checks()
    exact, flipped, wrong = ({"action": (torch.arange(8) < count).long()} for count in (0, 1, 8))
    assert passes_check(tracer, checks, exact, flipped, exact) and not passes_check(tracer, checks, exact, wrong, exact)
    assert not tracer.warnings
    assert not passes_check(tracer, checks, exact, flipped, flipped) and "its action" in tracer.warnings[0]


def test_a_recording_that_has_missed_a_check_is_not_used_because_another_has_passed_its_own():
    tracer, right = tracing.Tracer(algorithm_of(job_of()), []), {"value": torch.tensor([1, -torch.inf])}
    tracer.record(lambda: None, lambda: None)
    recordings = [(tracing.Checks(), right), (tracing.Checks(), {"value": torch.tensor([9, -torch.inf])})]
    used = [tracer.may_replay(c) or passes_check(tracer, c, right, found, right) for c, found in recordings * 4]
    assert used == [True, False] * 3 + [False] * 2 and "native kernels" in tracer.warnings[0]


def test_a_wrong_gradient_of_a_small_parameter_is_a_mismatch():
    large, small = tracing.GRADIENT + "weight", tracing.GRADIENT + "bias"
    expected = {large: torch.ones(100), small: torch.tensor([0.05])}
    assert tracing.first_mismatch(expected | {small: torch.zeros(1)}, expected, 2e-2) == small


def test_the_average_follows_a_buffer_that_a_layer_replaces():
    learner, _ = trained(job_of("Quiet", "Unsworn", average_over_updates=10), Learner)
    learner.module.encoder.layers[1].running_mean = torch.full((8,), 7.0)
    learner._update_average()
    assert learner.get_policy()["encoder.layers.1.running_mean"].tolist() == [7] * 8
