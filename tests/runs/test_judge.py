"""The judge's decisions, on policies whose episodes are drawn from known distributions."""

import math

import numpy as np
import pytest
from builders import make_job

from rlpipe.runtime.intervals import interval
from rlpipe.runtime.judge import Judge
from rlpipe.spec.reports import Counters, Evaluation, Snapshot
from rlpipe.store.best import Best
from rlpipe.store.checkpoints import CheckpointWriter, load_checkpoint


def always(value):
    return lambda rng, count: np.full(count, float(value))


def normal(mean, spread):
    return lambda rng, count: rng.normal(mean, spread, count)


def blackjack(rng, count):
    return rng.choice([-1.0, 0, 1], count, p=[0.48, 0.09, 0.43])


def rarely_falls(rng, count):
    return np.where(rng.random(count) < 0.03, 20.0, 500)


class Run:
    """Stands for the trial and the evaluator. A policy is a function that draws returns."""

    def __init__(self, length=1, every=25_000, episodes=20, goal=None, seed=0, sides=1, **evaluation):
        evaluation |= {"episodes": episodes}
        job = make_job(run_dir=".", seed=seed, stop={"eval_return": goal}, evaluation=evaluation)
        self.best = Best(job, CheckpointWriter(job))
        self.judge, self.length, self.every = Judge(job.config, *self.best.champions, sides), length, every
        self.policies, self.requests, self.steps = {}, [], 0

    def assess(self, policy, **more):
        self.steps += self.every
        self.policies[self.steps] = policy, more
        return self._decide(self.judge.assess(Snapshot(Counters(env_steps=self.steps), {"w": np.zeros(1)})))

    def score(self):
        return self._decide(self.judge.score(self.steps))

    @property
    def best_index(self):
        return self.best.champions[0].results.snapshot.counters.env_steps // self.every - 1

    @property
    def episodes(self):
        return sum(request.episodes for request in self.requests)

    def _decide(self, decision):
        evaluation = None
        try:
            while request := decision.send(evaluation):
                self.requests.append(request)
                policy, more = self.policies[request.snapshot.counters.env_steps]
                returns = policy(np.random.default_rng(request.seed), request.episodes).tolist()
                failures = {index: "Boom" for index, value in enumerate(returns) if math.isnan(value)}
                evaluation = Evaluation(
                    np.nan_to_num(returns).tolist(), [self.length] * len(returns), **more, failures=failures
                )
        except StopIteration as end:
            return end.value


@pytest.mark.parametrize(
    ("draw", "mean", "count"),
    [
        (blackjack, -0.05, 6),
        (blackjack, -0.05, 200),
        (rarely_falls, 485.6, 64),
        (lambda rng, count: rng.lognormal(0, 1, count), math.exp(0.5), 20),
        (lambda rng, count: -rng.exponential(1, count), -1, 10),
        (normal(0, 1), 0, 3),
    ],
)
def test_the_interval_covers_skewed_and_discrete_returns_and_is_not_much_wider_than_it_must_be(draw, mean, count):
    rng = np.random.default_rng(0)
    low, high = np.array([interval(draw(rng, count), draw(rng, count)) for _ in range(400)]).T
    assert ((low <= mean) & (mean <= high)).mean() >= 0.935
    assert (high - low).mean() < 2.2 * 3.92 * draw(rng, 10**5).std() / math.sqrt(count)


def test_for_wins_and_losses_the_interval_holds_that_of_clopper_and_pearson():
    assert interval(np.repeat([1.0, 0], [2, 18]), np.zeros(0)) == pytest.approx((0, 0.3170), abs=1e-4)
    assert interval(np.ones(20), np.zeros(1)) == pytest.approx((0.8316, 1), abs=1e-4)


def test_a_deterministic_task_plays_no_extra_episode_and_a_tie_goes_to_the_newer_policy():
    run = Run(goal=6)
    for value, best in [(5, 0), (4, 0), (5, 2), (-1, 2), (6, 4)]:
        assert (run.assess(always(value)).has_reached_goal, run.best_index) == (value == 6, best)
    score = run.score()
    assert (score.low, score.mean, score.high, run.episodes) == (6, 6, 6, 6 * 20)


def test_luck_neither_reaches_a_goal_nor_flatters_the_score():
    covered = 0
    for seed in range(20):
        run = Run(goal=0.2, seed=seed)
        assert not any(run.assess(blackjack).has_reached_goal for _ in range(20))
        score = run.score()
        covered += score.low <= -0.05 <= score.high
        assert score.high - score.low < 0.15
        assert len({request.seed for request in run.requests}) == len(run.requests)
    assert covered >= 17


@pytest.mark.parametrize(("goal", "noise"), [(0.94, 0.005), (0.97, 0)])
def test_a_streak_without_a_failure_does_not_reach_a_goal_if_the_policy_before_failed_at_times(goal, noise):
    def succeeding(share):
        return lambda rng, count: rng.normal(0.97, noise, count) * (rng.random(count) < share)

    stops = 0
    for seed in range(20):
        run = Run(50, goal=goal, seed=seed)
        run.assess(succeeding(0.5))
        stops += any(run.assess(succeeding(0.92)).has_reached_goal for _ in range(20))
        assert run.assess(succeeding(1)).has_reached_goal
    assert stops <= 1


def test_a_goal_that_is_too_costly_to_confirm_is_reached_by_the_second_perfect_policy_in_a_row():
    run = Run(27_000, goal=1)
    run.assess(blackjack)
    assert [run.assess(always(1)).has_reached_goal for _ in range(2)] == [False, True]


def test_two_lucky_episodes_do_not_reach_a_goal():
    for seed in range(10):
        run = Run(goal=0.5, episodes=2, seed=seed)
        run.assess(lambda rng, count: np.resize([-1.0, 0], count))
        assert not any(run.assess(blackjack).has_reached_goal for _ in range(20))


@pytest.mark.parametrize(
    ("goal", "length", "policy", "most_episodes"),
    [
        (475, 500, always(500), 128),
        (475, 500, lambda rng, n: np.minimum(500, rng.normal(540, 50, n)), 128),
        (-200, 200, normal(-150, 90), 256),
    ],
)
def test_a_policy_that_is_at_the_goal_stops_the_run_at_once(goal, length, policy, most_episodes):
    for seed in range(10):
        run = Run(length, every=10_000, episodes=64, goal=goal, seed=seed)
        run.assess(normal(goal - 400, 10))
        assert run.assess(policy).has_reached_goal and run.episodes <= 64 + most_episodes


def test_the_better_of_close_policies_is_chosen_more_often_than_by_one_evaluation():
    """By its first 20 episodes, the policy that is better by 0.15 would win 35% of these runs."""
    wins = 0
    for seed in range(30):
        run = Run(seed=seed)
        for index in range(6):
            run.assess(normal(0.15 * (index == 3), 1))
        wins += run.best_index == 3
    assert wins >= 24


@pytest.mark.parametrize("length", [5, 2000, 27_000])
def test_extra_episodes_cost_a_bounded_share_of_training(length):
    run = Run(length, every=250_000, episodes=10)
    for _ in range(20):
        run.assess(normal(0, 1))
    run.score()
    assert 0 < (run.episodes - 21 * 10) * length <= 0.3 * run.steps


def test_the_sides_of_a_game_divide_that_share():
    run = Run(100, every=25_000, episodes=10, sides=2)
    for _ in range(20):
        run.assess(normal(0, 1))
    run.score()
    assert 0.1 * run.steps < (run.episodes - 21 * 10) * 100 <= 0.15 * run.steps


def test_an_interrupt_plays_no_extra_episode():
    run = Run(goal=0)
    run.assess(normal(-0.5, 1))
    run.judge.is_hurried, before = True, run.episodes
    run.assess(normal(0.3, 1))
    assert run.score().episodes == 20 and run.episodes == before + 40


def test_a_perfect_sample_of_a_noisy_task_leaves_room_for_a_rare_fall():
    run = Run(500, every=10_000, episodes=64)
    run.assess(normal(20, 3))
    run.assess(always(500))
    score = run.score()
    assert 465 < score.low < 480 and score.mean == score.high == 500


def test_a_policy_that_fails_before_any_cost_is_known_neither_stays_best_nor_reaches_the_goal():
    run = Run(goal=-50)
    assert not run.assess(always(math.nan)).has_reached_goal
    run.assess(always(-100))
    assert run.best_index == 1 and run.score().mean == -100


@pytest.mark.parametrize(("safe", "risky"), [(6, 10), (-10, -5)])
def test_failed_episodes_count_against_a_policy(safe, risky):
    run = Run()
    run.assess(always(safe))
    verdict = run.assess(lambda rng, count: np.resize([risky, math.nan], count))
    assert run.best_index == 0 and verdict.evaluation.mean < safe and verdict.record()["num_failed_episodes"] == 10


def test_under_self_play_the_rating_chooses_also_after_a_resume_unless_a_policy_reaches_the_goal():
    for mean, elo, kept in [(0.9, 100, 0.9), (0.5, 300, 0.5), (0.92, 200, 0.5), (0.95, 200, 0.95)]:
        run = Run(goal=0.95)
        run.best.take_over(pytest.fail)
        run.assess(always(mean), duels={"elo": elo})
        run.best.save()
        assert load_checkpoint(".").mean == pytest.approx(kept)
