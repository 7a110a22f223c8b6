import numpy as np
import pytest
from builders import counter_env, every_item, gym_env, make_job

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of, get_weights, make_module
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.runtime.evaluators import make_evaluator
from rlpipe.spec import metrics
from rlpipe.spec.errors import RunError
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.reports import Counters, EvaluationRequest, Snapshot

FLAKY = gym_env("tiny_envs:Troubled-v0", fault="raise", steps=4)


def evaluated(job):
    algorithm, config = algorithm_of(job), job.config.evaluation
    evaluator = make_evaluator({SOLE: algorithm}, job.config.env, config)
    evaluator.start(EvaluationRequest(Snapshot(Counters(), get_weights(make_module(algorithm))), 0, config.episodes))
    return evaluator.advance(np.inf)


def test_a_crash_ends_its_episode_like_a_time_limit_and_invents_no_step():
    job = make_job(env=counter_env(length=9, crash_at=3), algorithm={"n_step": 1})
    fragment, replay = (
        EnvRunner(job, 0).sample(),
        ReplayBuffer(job.spec, job.config.replay, algorithm_of(job).view(), 0),
    )
    replay.add(fragment)
    batch = every_item(replay).batch
    assert batch.obs["obs"][:, 1].tolist() == [0, 1, 0, 1, 0]
    assert batch.next_obs["obs"][:, 1].tolist() == batch.reward.tolist() == [1, 2, 1, 2, 1]
    assert batch.discount.tolist() == [0.5] * 5
    assert (fragment.tally.episodes, fragment.tally.counts) == (0, {metrics.ENV_RESTARTS: 2})
    assert "RuntimeError: the simulator broke" in fragment.tally.warnings[0]


def test_crashes_with_whole_episodes_between_them_go_on_for_ever_and_others_fail():
    sturdy = EnvRunner(make_job(env=FLAKY, cluster={"rollout_fragment_length": 600}), 0)
    assert sturdy.sample().tally.counts[metrics.ENV_RESTARTS] == 100
    broken = EnvRunner(make_job(env=counter_env(crash_at=3), cluster={"rollout_fragment_length": 600}), 0)
    with pytest.raises(RunError, match="the simulator broke"):
        broken.sample()


def test_an_evaluation_counts_a_crashed_episode_and_does_not_replace_it():
    job = make_job(env=FLAKY, evaluation={"episodes": 40})
    evaluation = evaluated(job)
    assert (evaluation.lengths, list(evaluation.failures)) == ([3] * 20 + [1] * 20, list(range(20, 40)))
    assert "RuntimeError: the simulator broke" in evaluation.first_failure


@pytest.mark.parametrize("game", [False, True])
def test_an_evaluation_may_fail_more_episodes_in_a_row_than_max_restarts(game):
    script = {"kind": "pettingzoo", "id": None, "_target_": "tiny_games.Script", "kwargs": {"crash_in": 1}}
    env = script if game else counter_env(crash_at=3)
    job = make_job(env=env | {"max_restarts": 1}, evaluation={"episodes": 5, "max_copies": 1})
    assert list(evaluated(job).failures) == [0, 1, 2, 3, 4]


def test_a_runner_reads_final_info_keys_at_each_episodes_end():
    job = make_job(env=gym_env("tiny_envs:Corridor-v0") | {"final_info_keys": ["room"]})
    assert EnvRunner(job, 0).sample().tally.means()["env_runners/info/room"] == 13
