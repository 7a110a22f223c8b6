"""Calls that travel with the weights, to every copy of a runner's environment."""

import gymnasium
import numpy as np
import pytest
from builders import gym_env, make_job

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of, algorithms_of, fresh_weights, get_weights, make_module
from rlpipe.learning.loop import LearnerLoop
from rlpipe.runtime.evaluators import make_evaluator
from rlpipe.runtime.inline import InlineRunners
from rlpipe.spec.calls import Call
from rlpipe.spec.errors import RunError
from rlpipe.spec.fragment import Weights
from rlpipe.spec.reports import Counters, EvaluationRequest, Snapshot


class Levels(gymnasium.Env):
    """Shows the level that it had at the episode's start, for three steps."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, crash_at=None):
        self.level, self.steps, self.crash_at = 0, 0, crash_at

    def promote(self, by=1):
        self.level += by

    def reset(self, *, seed=None, options=None):
        self.shown, self.t = np.float32([self.level]), 0
        return self.shown, {}

    def step(self, action):
        self.steps, self.t = self.steps + 1, self.t + 1
        if self.steps == self.crash_at:
            raise RuntimeError("the simulator broke")
        return self.shown, 0.0, self.t == 3, False, {"t": self.t}


gymnasium.register("Levels-v0", Levels)
ONE, TEN = Call("promote", (), {}).line(), Call("promote", (), {"by": 10}).line()


def levels_job(**kwargs):
    return make_job(env=gym_env("Levels-v0", **kwargs), cluster={"num_envs_per_env_runner": 2})


def levels_after(runner, job, calls):
    weights = Weights(0, get_weights(make_module(algorithm_of(job))), calls=calls)
    return set(runner.sample(weights).obs["obs"].ravel().tolist())


def test_each_call_reaches_each_copy_once_and_a_new_runner_before_its_first_episode():
    runner = EnvRunner(job := levels_job(), 0)
    assert [levels_after(runner, job, calls) for calls in (ONE, ONE, ONE + TEN, ONE + TEN)] == [{1}, {1}, {1, 11}, {11}]
    assert levels_after(EnvRunner(job, 1), job, ONE + TEN) == {11}


def test_a_rebuilt_copy_gets_all_calls_again():
    job = levels_job(crash_at=5)
    assert levels_after(runner := EnvRunner(job, 0), job, ONE + TEN) == {11}
    assert runner.sample().tally.counts["env_runners/num_env_restarts"]


def test_a_call_travels_during_the_warm_up_when_the_weights_stand_still():
    source = InlineRunners(job := levels_job())
    loop = LearnerLoop(job, source)
    source.receive(0, loop._weights, None)
    loop.calls = TEN
    assert source.receive(0, loop._weights, None).obs["obs"].max() == 10


@pytest.mark.parametrize(
    ("env", "call", "message"),
    [
        ("Levels-v0", Call("promot", (), {}), "has no public method promot"),
        ("Levels-v0", Call("__init__", (), {}), "has no public method __init__"),
        ("Levels-v0", Call("promote", ("up",), {}), "promote of Levels-v0 raised TypeError"),
        ("CartPole-v1", Call("promote", (), {}), "native vector environment"),
    ],
)
def test_a_call_that_cannot_be_made_is_named(env, call, message):
    job = make_job(env=gym_env(env))
    with pytest.raises(RunError, match=message):
        levels_after(EnvRunner(job, 0), job, call.line())


def test_an_evaluation_has_its_step_and_the_means_of_the_info_keys():
    job = make_job(env=gym_env("Levels-v0") | {"info_keys": ["t", "absent"]})
    evaluator = make_evaluator(algorithms_of(job), job.config.env, job.config.evaluation)
    evaluator.start(EvaluationRequest(Snapshot(Counters(env_steps=70), fresh_weights(job)), seed=0, episodes=4))
    evaluation = evaluator.advance(np.inf)
    assert (evaluation.info, evaluation.env_steps) == ({"t": 2}, 70)
