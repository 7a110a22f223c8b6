"""Which agents are a team, and how each side's best policy is chosen where their interests differ."""

import numpy as np
import pytest
from builders import make_job
from running import train

import rlpipe
from rlpipe.config.teams import teams_in
from rlpipe.runtime.jury import Jury
from rlpipe.spec.lineup import Lineup, of_all, of_policy
from rlpipe.spec.reports import AGAINST_POOL, Counters, Evaluation, Snapshot
from rlpipe.store.best import Best
from rlpipe.store.checkpoints import CheckpointWriter, load_checkpoint

EPISODES = 200
ALONE = [[0], [1], [2], [3]]
OPPOSED = [["adversary_*"], ["agent_*"]]


def noise(rng, seats=4):
    return rng.normal(size=(EPISODES, seats))


def with_absences(rng):
    return np.where(rng.random((EPISODES, 4)) < 0.3, np.nan, noise(rng, 1) * [1, 1, -1, -1])


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        pytest.param(lambda rng: noise(rng, 1).repeat(4, 1), [[0, 1, 2, 3]], id="a team"),
        pytest.param(lambda rng: noise(rng, 1) + noise(rng), [[0, 1, 2, 3]], id="a team with rewards of their own"),
        pytest.param(noise, [[0, 1, 2, 3]], id="independent agents"),
        pytest.param(lambda rng: noise(rng, 1) * [1, -1, 1, -1] + noise(rng) / 2, [[0, 2], [1, 3]], id="two teams"),
        pytest.param(lambda rng: noise(rng, 1) * [-1, 1e3, 1e3, 1e3], [[0], [1, 2, 3]], id="one against three"),
        pytest.param(with_absences, [[0, 1], [2, 3]], id="two teams with absent agents"),
        pytest.param(lambda rng: np.eye(4)[rng.integers(4, size=EPISODES)], ALONE, id="free for all"),
        pytest.param(
            lambda rng: np.eye(12)[rng.integers(12, size=EPISODES)], [[seat] for seat in range(12)], id="a crowd"
        ),
        pytest.param(lambda rng: np.zeros((EPISODES, 4)), None, id="no reward"),
        pytest.param(lambda rng: noise(rng)[:5], None, id="too few episodes"),
    ],
)
def test_random_play_shows_the_teams(draw, expected):
    assert [teams_in(draw(np.random.default_rng(seed))) for seed in range(20)] == [expected] * 20


@pytest.mark.parametrize(
    ("policies", "teams", "expected"),
    [("abc", (0, 0, 0), ["abc"]), ("abc", (0, 0, 1), ["ab", "c"]), ("abbc", (0, 0, 1, 1), ["abc"])],
)
def test_policies_that_share_a_team_are_one_side(policies, teams, expected):
    assert ["".join(side) for side in Lineup(tuple(policies), tuple(policies), teams).sides] == expected


class Run:
    """Stands for the trial and the evaluator. A policy's weights are its returns against chance and the pool."""

    def __init__(self, teams=OPPOSED, **evaluation):
        env = {"kind": "pettingzoo", "id": None, "_target_": "tiny_games.Tag", "teams": teams}
        env["policies"] = {"hunters": ["adversary_*"], "prey": ["agent_*"]}
        job = make_job(run_dir=".", env=env, evaluation=evaluation)
        self.best = Best(job, CheckpointWriter(job))
        self.best.take_over(pytest.fail)
        self.jury, self.requests = Jury(job, self.best), []

    def assess(self, env_steps, **returns):
        weights = of_all({policy: {"w": np.full(2, value, float)} for policy, value in returns.items()})
        ruling = self.decide(self.jury.assess(Snapshot(Counters(env_steps=env_steps), weights)))
        self.jury.enrol(ruling)
        self.best.save()
        return ruling

    def decide(self, decision):
        evaluation, self.requests = None, []
        try:
            while request := decision.send(evaluation):
                snapshot, count = request.snapshot, request.episodes
                self.requests.append((*request.side, snapshot.counters.env_steps, len(snapshot.pool)))
                by_chance, by_pool = sum(of_policy(policy, snapshot.weights)["w"] for policy in request.side)
                by_episode = {AGAINST_POOL: [by_pool] * count} if snapshot.pool else {}
                evaluation = Evaluation([by_chance] * count, [1] * count, by_episode=by_episode)
        except StopIteration as end:
            return end.value


def saved_best():
    """For each policy, the env steps at which it was taken and its return against chance."""
    saved = load_checkpoint(".")
    own = {policy: saved.for_agent(policy).snapshot for policy in saved.specs}
    return {policy: (each.counters.env_steps, each.weights["w"][0]) for policy, each in own.items()}


def test_each_side_keeps_its_best_policy_from_its_own_moment_also_after_a_resume():
    run = Run()
    for env_steps, hunters, prey in [(100, 1, 5), (200, 30, 2), (300, 20, 4)]:
        assert run.assess(env_steps, hunters=hunters, prey=prey).evaluation.mean == (hunters + prey) / 2
    assert saved_best() == {"hunters": (200, 30), "prey": (100, 5)}
    row = run.decide(run.jury.score(300))
    assert [row[f"{prefix}score/mean"] for prefix in ("policies/hunters/", "policies/prey/", "")] == [30, 5, 17.5]

    resumed = Run()
    assert list(resumed.jury.best_by_policy().values()) == [30, 5]
    resumed.assess(400, hunters=29, prey=6)
    assert saved_best() == {"hunters": (200, 30), "prey": (400, 6)}


def test_the_holder_plays_again_only_when_the_pool_has_changed():
    run = Run()
    for env_steps, pool, replays in [(100, 0, False), (110, 1, True), (200, 1, False), (210, 2, True)]:
        run.assess(env_steps, hunters=-env_steps, prey=-env_steps)
        expected = [("prey", env_steps, pool), *[("prey", 100, pool)] * replays]
        assert [request for request in run.requests if request[0] == "prey"] == expected


def test_the_pool_decides_between_policies_that_do_equally_well_against_chance():
    run = Run()
    run.assess(100, hunters=[1, 0.5], prey=[1, 0.5])
    run.assess(200, hunters=[1, 0], prey=[1, 1])
    assert saved_best() == {"hunters": (100, 1), "prey": (200, 1)}


def test_a_named_opponent_takes_the_place_of_the_pool():
    run = Run(opponent="tiny_games.cheat")
    run.assess(100, hunters=1, prey=1)
    assert run.jury.pool == ()


def test_a_teams_policies_come_from_one_moment():
    run = Run(teams="auto")
    for env_steps, hunters, prey in [(100, 9, 0), (200, 5, 5), (300, 0, 9)]:
        run.assess(env_steps, hunters=hunters, prey=prey)
    assert saved_best() == {"hunters": (200, 5), "prey": (200, 5)}


@pytest.mark.parametrize(
    ("game", "teams"),
    [
        ("Hunt", [["hare"], ["fox_0", "fox_1", "fox_2"]]),
        pytest.param("Race", [["p0"], ["p1"], ["p2"]], marks=pytest.mark.slow),
    ],
)
def test_the_best_policy_is_the_trained_one_although_training_lowers_the_sum_of_all_returns(game, teams):
    """The first policy is evaluated before any update."""
    settings = ["algorithm.lr=1e-2", "algorithm.gamma=0.1", "replay.learning_starts=600", "stop.env_steps=3000"]
    settings += ["evaluation.every_env_steps=500", "evaluation.episodes=24", "cluster.num_envs_per_env_runner=12"]
    run_dir = train("env=pettingzoo", f"env._target_=tiny_games.{game}", *settings).run_dir
    assert load_checkpoint(run_dir).config["env"]["teams"] == teams
    assert rlpipe.load_policy(run_dir).act(np.eye(4)).tolist() == [0, 1, 2, 3]
