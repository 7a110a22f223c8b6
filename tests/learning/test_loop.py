import dataclasses

import numpy as np
import pytest
from builders import constant_q, counter_env, every_item, gym_env, make_job

from rlpipe.algorithms.modules import algorithm_of
from rlpipe.learning.loop import LearnerLoop
from rlpipe.runtime.inline import InlineRunners
from rlpipe.spec import metrics
from rlpipe.spec.errors import DivergedError
from rlpipe.spec.lineup import SOLE
from rlpipe.store.buckets import LOCK

ENDLESS = counter_env(length=10**9, scale=0)


def run(job, seconds=np.inf):
    """The loop at its stop, and every Progress on the way."""
    loop = LearnerLoop(job, InlineRunners(job))
    reports = [loop.advance(seconds)]
    while not reports[-1].stop_reason:
        reports.append(loop.advance(seconds))
    return loop, reports


@pytest.mark.parametrize(("ratio", "batch_size"), [(0.78, 8), (4, 32), (32, 256)])
def test_samples_per_insert_is_held_within_five_percent(ratio, batch_size):
    job = make_job(
        algorithm={"batch_size": batch_size},
        replay={"samples_per_insert": ratio, "learning_starts": 100, "capacity": 200},
        cluster={"num_env_runners": 2, "num_envs_per_env_runner": 2},
        stop={"env_steps": 400},
    )
    counters = run(job)[1][-1].counters
    assert 400 <= counters.env_steps < 416
    assert counters.trained_steps == counters.updates * batch_size
    assert counters.trained_steps / (counters.env_steps - 100) == pytest.approx(ratio, rel=0.05)


def test_small_batches_share_a_draw_and_every_one_of_them_sets_its_priorities():
    job = make_job(algorithm={"batch_size": 4}, replay={"samples_per_insert": 4, "learning_starts": 32})
    loop = LearnerLoop(job, source := InlineRunners(job))
    trainee, rated = loop.trainees[SOLE], []
    while trainee.feed.limiter.owed < 4 * 11:
        trainee.insert(source.receive(0, loop._weights, None))
        trainee.agree([trainee.status()])
    owed, trainee.feed.update_priorities = trainee.feed.limiter.owed, lambda keys, _: rated.append(len(keys))
    while trainee.agree([trainee.status()]):
        trainee.update(0)
    assert rated[0] == 8 * 4 and len(rated) > 1
    assert sum(rated) == 4 * trainee.updates.count == owed


def test_nothing_is_learned_during_the_warm_up():
    counters = run(make_job(env=ENDLESS, replay={"learning_starts": 64}, stop={"env_steps": 64}))[1][-1].counters
    assert (counters.env_steps, counters.updates) == (64, 0)


def test_a_warm_up_shorter_than_the_first_window_waits_for_an_item():
    cluster = {"rollout_fragment_length": 1}
    job = make_job(env=ENDLESS, replay={"learning_starts": 1}, cluster=cluster, stop={"env_steps": 3})
    assert run(job)[1][-1].counters.updates == 0


def test_without_a_ratio_each_runner_is_heard_between_updates():
    replay, cluster = {"samples_per_insert": None, "learning_starts": 32}, {"num_env_runners": 2}
    counters = run(make_job(env=ENDLESS, replay=replay, cluster=cluster, stop={"env_steps": 96}))[1][-1].counters
    assert (counters.env_steps, counters.updates) == (96, 5)


def test_evaluations_and_snapshots_fall_due_at_their_own_periods():
    job = make_job(
        env=ENDLESS,
        evaluation={"every_env_steps": 20},
        checkpoint={"snapshot_every_env_steps": 32},
        stop={"env_steps": 64},
    )
    _, reports = run(job)
    assert [r.to_evaluate.counters.env_steps for r in reports if r.to_evaluate] == [24, 40, 64]
    assert [r.to_keep.counters.env_steps for r in reports if r.to_keep] == [32, 64]
    assert [r.stop_reason for r in reports] == [None] * 4 + ["env_steps"]


@pytest.mark.parametrize(("sync_steps", "lag"), [(8, 0), (32, (0 + 1 + 2 + 3) / 8)])
def test_policy_lag_counts_the_updates_since_a_fragments_weights(sync_steps, lag):
    job = make_job(env=ENDLESS, cluster={"weight_sync_steps": sync_steps}, stop={"env_steps": 64})
    assert run(job)[1][-1].tally.means()[metrics.POLICY_LAG] == lag


def test_the_learners_priorities_replace_the_runners():
    job = make_job(
        env=gym_env("builders:AnySpaces-v0"),
        algorithm={"n_step": 1, "gamma": 0, "dueling": False, "epsilon_base": 0, "lr": 0.5, "batch_size": 7},
        replay={"learning_starts": 1, "samples_per_insert": 2, "alpha": 1, "beta": 1},
        cluster={"weight_sync_steps": 1000},
        evaluation={"every_env_steps": 16},
    )
    job = dataclasses.replace(job, initial_weights=constant_q(algorithm_of(job), [0, 0]))
    loop = LearnerLoop(job, InlineRunners(job))
    assert loop.advance(np.inf).counters.updates == 2
    # Every reward is 1. The runner still values it at 0, and Adam's first step took the learner to 0.5.
    assert every_item(loop.trainees[SOLE].feed.buffer).weights.tolist() == pytest.approx([1] * 7 + [0.5] * 8)


def test_the_result_does_not_depend_on_how_the_time_is_sliced():
    def weights(seed, seconds):
        loop, _ = run(make_job(seed=seed, env=gym_env("CartPole-v1"), stop={"env_steps": 100}), seconds)
        return [array.tolist() for array in loop.checkpoint().weights.values()]

    assert weights(0, np.inf) == weights(0, 1e-3) != weights(1, np.inf)


def test_a_diverged_loss_stops_the_loop():
    with pytest.raises(DivergedError, match="the loss diverged at update 1 "):
        run(make_job(env=counter_env(scale=1e30), stop={"env_steps": 100}))


def test_a_replay_file_that_goes_while_a_run_resumes_costs_only_the_replay(tmp_path):
    job = make_job(env=gym_env("CartPole-v1"), stop={"env_steps": 64}, run_dir=str(tmp_path))
    (tmp_path / LOCK).write_text(job.token)
    saved = run(job)[0].checkpoint()
    (tmp_path / saved.parts[0]["chunks"][0]["name"]).unlink()
    loop = LearnerLoop(job, InlineRunners(job))
    loop.restore(saved)
    progress = loop.advance(np.inf)
    assert (loop.trainees[SOLE].feed.buffer.storage.num_added, progress.counters.updates) == (0, saved.counters.updates)
    assert "waits for it to refill" in str(progress.tally.warnings)


class Late(InlineRunners):
    """Has a fragment ready only at every `period`th look."""

    looks = 0

    def receive(self, *arguments):
        self.looks += 1
        return None if self.looks % self.period else super().receive(*arguments)


@pytest.mark.parametrize(("period", "fewest", "most"), [(1, 24, 27), (8, 50, 65), (50, 70, 80)])
def test_a_learner_keeps_the_usual_ratio_and_trains_in_its_spare_time_up_to_the_higher_one(period, fewest, most):
    replay = {"samples_per_insert": 3, "max_samples_per_insert": 10}  # 3 to 10 updates for each of 8 fragments
    job = make_job(env=ENDLESS, replay=replay, cluster={"cpu_graphs": False}, stop={"env_steps": 96})
    source = Late(job)
    source.period = period
    assert fewest <= LearnerLoop(job, source).advance(np.inf).counters.updates <= most


def test_no_spare_update_is_made_while_fragments_are_waiting():
    replay = {"samples_per_insert": 0.25, "max_samples_per_insert": 10}  # one update is due for every 4 fragments
    job = make_job(env=ENDLESS, replay=replay, cluster={"cpu_graphs": False}, stop={"env_steps": 352})
    source = Late(job)
    source.period = 1
    assert 9 <= LearnerLoop(job, source).advance(np.inf).counters.updates <= 12  # of 40 fragments
