import numpy as np
import pytest
from builders import R2D2_SETTINGS, Bandit, atari_env, constant_q, counter_env, gym_env, make_job

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.modules import algorithm_of, algorithms_of, get_weights, make_module
from rlpipe.runtime.evaluators import make_evaluator
from rlpipe.sources.opening import open_source
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.reports import Counters, EvaluationRequest, Snapshot

BANDIT = gym_env("builders:Bandit-v0")


def evaluator_of(job):
    return make_evaluator(algorithms_of(job), job.config.env, job.config.evaluation)


def request(job, weights, seed=0):
    return EvaluationRequest(Snapshot(Counters(), weights), seed, job.config.evaluation.episodes)


def evaluate(env, q=(0, 1), seed=0, algorithm=None, **evaluation):
    job = make_job(env=env, algorithm=algorithm or {}, evaluation=evaluation)
    evaluator = evaluator_of(job)
    evaluator.start(request(job, constant_q(algorithm_of(job), q), seed))
    return evaluator.advance(np.inf)


@pytest.mark.parametrize(("q", "score"), [((0, 1), 10), ((1, 0), 0)])
def test_evaluation_is_greedy_however_much_the_runners_explore(q, score):
    assert evaluate(BANDIT, q, algorithm={"epsilon_base": 1}).returns == [score] * 4


def test_evaluation_has_an_epsilon_of_its_own():
    assert evaluate(BANDIT, epsilon=0.4, episodes=96).mean == pytest.approx(8, abs=0.4)


@pytest.mark.parametrize("episodes", [1, 32, 33, 70])
def test_the_episodes_asked_for_are_played_whole_and_scored_on_raw_rewards(episodes):
    result = evaluate(counter_env(length=4), algorithm={"clip_rewards": True}, episodes=episodes)
    assert (result.returns, result.lengths) == ([10] * episodes, [4] * episodes)


def test_short_episodes_do_not_crowd_out_long_ones():
    result = evaluate(gym_env("builders:Bandit-v0", shortest=1, longest=39), episodes=128)
    assert result.returns == result.lengths
    assert result.mean == pytest.approx(20, abs=3)


def test_an_endless_episode_is_cut_at_the_cap():
    result = evaluate(counter_env(length=10**9), max_episode_steps=3)
    assert (result.returns, result.lengths) == ([6] * 4, [3] * 4)


def test_the_seed_decides_the_episodes():
    env = gym_env("builders:Bandit-v0", shortest=1, longest=39)
    first, again, other = (evaluate(env, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_new_evaluation_replaces_one_that_is_under_way():
    job = make_job(env=BANDIT)
    algorithm = algorithm_of(job)
    evaluator = evaluator_of(job)
    evaluator.start(request(job, constant_q(algorithm, [1, 0])))
    assert evaluator.advance(0) is None
    evaluator.start(request(job, constant_q(algorithm, [0, 1])))
    assert evaluator.advance(np.inf).returns == [10] * 4


def test_a_copy_that_has_finished_is_stepped_no_more(monkeypatch):
    steps, step = [], Bandit.step
    monkeypatch.setattr(Bandit, "step", lambda self, action: steps.append(action) or step(self, action))
    result = evaluate(gym_env("builders:Bandit-v0", shortest=1, longest=39), episodes=64)
    assert len(steps) == sum(result.lengths) < 64 * 30


@pytest.mark.parametrize(
    ("env", "network", "count"),
    [
        (gym_env("CartPole-v1"), {}, 12),
        ({"id": None, "_target_": "gymnasium.envs.classic_control.CartPoleEnv"}, {}, 12),
        (atari_env("asterix", sticky_actions=0.25, noop_max=9), {"conv_filters": [[2, 8, 8]]}, 3),
    ],
)
def test_each_copy_plays_as_if_the_finished_ones_went_on(env, network, count):
    """With a recurrent policy, whose state must stay with its copy."""
    job = make_job(env=env, network=network, algorithm=R2D2_SETTINGS, evaluation={"episodes": count})
    algorithm = algorithm_of(job)
    module = make_module(algorithm, 3)
    for parameter in module.parameters():
        parameter.data *= 6  # so that the action depends on all that was seen
    evaluator = evaluator_of(job)
    evaluator.start(request(job, get_weights(module)))
    found = evaluator.advance(np.inf)

    source, agent = open_source(job.config.env, count), Agent(algorithm, count, module=module)
    (turns,), playing = source.reset(int(np.random.default_rng(0).integers(2**30))).turns, np.ones(count, bool)
    returns, lengths = np.zeros(count), np.zeros(count, int)
    while playing.any() and lengths.max() < 1000:
        (turns,) = source.step({SOLE: (action := agent.decide(turns.obs).action)}).turns
        agent.observe(action, turns.reward)
        returns, lengths = returns + playing * turns.reward, lengths + playing
        playing = playing & ~turns.done
    assert (found.returns, found.lengths) == (returns.tolist(), lengths.tolist())
    assert len(set(found.lengths)) > 1
