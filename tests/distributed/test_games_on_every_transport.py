"""Games, with one policy and with two, through Redis, under central inference, on Ray and with recorded decisions."""

import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import two_kinds
from builders import PPO, R2D2_SETTINGS, agent_of, constant_q, make_job
from redis_server import Rig, Server
from running import COMMAND, PATIENCE_S, SMALL, rows_of, started, summary_of, train
from serving import Table

import rlpipe
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of, algorithms_of, get_weights, make_module
from rlpipe.spec.fragment import Weights
from rlpipe.spec.lineup import of_all
from rlpipe.spec.rivals import Rival
from rlpipe.store.checkpoints import load_checkpoint

R2D2 = R2D2_SETTINGS | {"epsilon_base": 0.4}
AGENT57 = R2D2 | {"_target_": "rlpipe.algorithms.agent57.Agent57", "num_policies": 3, "curiosity": 0.8}
AGENT57 |= {"curious_gamma": 0.875, "bonus_scale": 0.5, "bandit_window": 10, "bandit_epsilon": 0.5}
ALGORITHMS = {"apex_dqn": {}, "r2d2": R2D2, "agent57": AGENT57, "ppo": PPO | {"core": "gru", "core_size": 8}}
# Agent57 extends R2D2, so its cases run R2D2's code too.
each_algorithm = pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param(settings, id=name, marks=[pytest.mark.slow] * (name == "r2d2"))
        for name, settings in ALGORITHMS.items()
    ],
)
POLICIES = {"pupil": 2, "teacher": 1}  # and their agents
QUICK = ["env=pettingzoo", "algorithm.gamma=0", "algorithm.lr=1e-2", "cluster.num_envs_per_env_runner=12"]
QUICK += ["cluster.rollout_fragment_length=8", "stop.env_steps=3000"]
QUIZ = [*QUICK, "env._target_=two_kinds.Quiz", "env.teams=[['*']]"]
SAMPLED, DROPPED = "num_env_steps_sampled_lifetime", "transport/num_dropped"


@pytest.fixture(autouse=True)
def _users_modules(_apart_from_the_user, monkeypatch):
    shutil.copy(two_kinds.__file__, ".")
    shutil.copy(Path(__file__).parents[2] / "examples" / "nim.py", ".")
    monkeypatch.syspath_prepend(Path.cwd())


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as server:
        yield server


def game_job(game, algorithm, env=None, runners=1, **changes):
    env = {"kind": "pettingzoo", "id": None, "_target_": game} | (env or {})
    cluster = {"num_env_runners": runners, "num_envs_per_env_runner": 12}
    return make_job(env=env, algorithm=algorithm, cluster=cluster, **changes)


def weights_of(job, version):
    """Each policy has a version of its own."""
    algorithms = algorithms_of(job)
    arrays = of_all({policy: get_weights(make_module(each, seed=version)) for policy, each in algorithms.items()})
    versions = {policy: version * POLICIES[policy] for policy in algorithms if policy}
    return Weights(sum(versions.values()) or version, arrays, versions=versions)


def assert_same(found, expected):
    assert (found.policy, found.offset, found.version) == (expected.policy, expected.offset, expected.version)
    assert found.tally.returns == expected.tally.returns
    assert found.arrays().keys() == expected.arrays().keys()
    for name, array in expected.arrays().items():
        np.testing.assert_allclose(found.arrays()[name], array, atol=1e-4, err_msg=name)


def assert_knows_the_answers(run_dir):
    for agent, actions in {"pupil_1": 2, "teacher": 3}.items():
        policy = rlpipe.load_policy(run_dir, "latest", agent=agent)
        assert [policy.act(question) for question in np.eye(actions, dtype=np.float32)] == [*range(actions)]


def command(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr


@each_algorithm
@pytest.mark.parametrize("game", ["tiny_games.Errand", "two_kinds.QuizInTurns"])
def test_central_inference_and_recorded_decisions_give_the_fragments_of_eager_local_acting(game, algorithm):
    job = game_job(game, algorithm, runners=2)
    table = Table(job, 2)
    served = [EnvRunner(job, index, make_explorer=table.seat) for index in range(2)]
    eager, recording, seen = [EnvRunner(job, index) for index in range(2)], EnvRunner(job, 0), []
    for runner in eager:
        for policy in job.specs:
            agent_of(runner, policy).recorded = None
    for version in range(1, 7):
        fragments = table.sample(served, weights := weights_of(job, version))
        expected = [runner.sample(weights) for runner in eager]
        for found, wanted in zip([*fragments, recording.sample(weights)], [*expected, expected[0]], strict=True):
            assert_same(found, wanted)
        seen += expected
    assert {fragment.policy for fragment in seen if fragment.terminated.any()} == job.specs.keys()
    for policy in job.specs:
        agent = agent_of(recording, policy)
        assert agent.recorded.tracer.is_trusted and all(agent.recorded._recordings.values() or [None])


@each_algorithm
def test_every_fragment_of_two_policies_crosses_redis_as_it_was_made(server, algorithm):
    job = game_job("two_kinds.QuizInTurns", algorithm, transport={"kind": "redis"})
    with ExitStack() as stack:
        rig, twin, weights = Rig(server, stack, job), EnvRunner(job, 0), weights_of(job, 3)
        rig.current, source = lambda: weights, rig.source()
        rig.runner()
        fragments = rig.take(source, 8)
    for fragment in fragments:
        assert_same(fragment, twin.sample(weights))
    assert {(f.policy, f.version) for f in fragments} == {("pupil", 6), ("teacher", 3)} and not source.num_dropped


def test_a_member_of_the_pool_reaches_a_redis_runner(server):
    """The policy takes one stone at a time, and the member takes three."""
    job = game_job("nim.Nim", {"epsilon_base": 0}, {"self_play": True, "pool_share": 1}, transport={"kind": "redis"})
    ours, theirs = (constant_q(algorithm_of(job), q) for q in ([2, 1, 0], [0, 1, 2]))
    with ExitStack() as stack:
        rig = Rig(server, stack, job)
        rig.current, source = lambda: Weights(0, ours, rival=Rival(100, None, theirs)), rig.source()
        rig.runner()
        first, *_, last = rig.take(source, 8)

    def stones_gone_between_turns(fragment, rows):
        stones = fragment.obs["obs/stones"][:rows].reshape(rows, -1)
        return set(np.diff(-stones, axis=0)[~(fragment.final[: rows - 1] | fragment.final[1:rows])].tolist())

    assert stones_gone_between_turns(first, 4) == {1 + 1}  # the first games began before the member came
    assert stones_gone_between_turns(last, 8) == {1 + 3}


@pytest.mark.parametrize("algorithm", ["apex_dqn", "ppo"])
def test_two_policies_learn_through_redis(server, algorithm):
    result = train(*QUIZ, f"algorithm={algorithm}", "transport=redis", f"transport.url={server.url}")
    assert (result.metrics["evaluation/episode_return_mean"], result.metrics[DROPPED]) == (9, 0)
    assert_knows_the_answers(result.run_dir)


@pytest.mark.slow
def test_an_outside_actor_plays_two_policies(server):
    with started("actor", "--url", server.url):
        result = train(*QUIZ, "transport=redis", f"transport.url={server.url}", "cluster.num_env_runners=0")
    assert result.metrics[DROPPED] == 0
    assert_knows_the_answers(result.run_dir)


def test_self_play_learns_through_redis_with_its_pool(server):
    nim = [*QUICK, "env._target_=nim.Nim", "algorithm.gamma=0.9", "evaluation.every_env_steps=1000"]
    result = train(*nim, "transport=redis", f"transport.url={server.url}")
    assert result.metrics[DROPPED] == 0 and len(load_checkpoint(result.run_dir, "latest").snapshot.pool) >= 2
    policy = rlpipe.load_policy(result.run_dir, "latest")
    assert [policy.act({"stones": stones, "action_mask": np.arange(3) < stones}) for stones in (2, 3)] == [2, 3]


def test_agent57_learns_a_game_of_turns():
    result = train(*QUIZ, "env._target_=two_kinds.QuizInTurns", "algorithm=agent57", "algorithm.core_size=8")
    assert result.metrics["evaluation/episode_return_mean"] == result.metrics["evaluation/episode_len_mean"]
    for policy in POLICIES:  # an agent has at most 3 moves, and the bandit sees each one's own return
        mean = result.metrics[f"policies/{policy}/exploration/policy/0/episode_return_mean"]
        assert 0.5 < mean <= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "algorithm=apex_dqn",
        "algorithm=ppo cluster.inference=central",
        "algorithm=apex_dqn cluster.num_learners=2",
        "algorithm=ppo cluster.num_learners=2",
    ],
)
def test_two_policies_learn_on_ray_and_resume(settings):
    in_turns = ["env._target_=two_kinds.QuizInTurns", "cluster.num_env_runners=2", "logger=none", "run_dir=run"]
    command(*SMALL, *QUIZ, *in_turns, *settings.split(), "stop.env_steps=6000")
    assert_knows_the_answers("run")
    before = rows_of("run")
    command("resume", "run", "stop.env_steps=9000")
    assert_knows_the_answers("run")
    last, resumed = before[-1], rows_of("run")[len(before) :]
    assert summary_of("run")["status"] == "finished" and resumed[-1][SAMPLED] >= 9000
    for policy in POLICIES:
        updates = f"policies/{policy}/num_updates_lifetime"
        assert 0 < last[updates] <= resumed[0][updates] and last[updates] < resumed[-1][updates]
    if "apex_dqn" in settings:  # the replays hold every step, those from before the resume too
        assert sum(resumed[-1][f"policies/{policy}/replay/size"] for policy in POLICIES) == resumed[-1][SAMPLED]
