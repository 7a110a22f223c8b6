import numpy as np
import pytest
from builders import constant_q, counter_env, every_item, gym_env, make_job

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.acting.ladder import ladder_ranks
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.learning.learner import Learner
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.spec import metrics
from rlpipe.spec.errors import DivergedError, RunError
from rlpipe.spec.fragment import NO_ITEM, Weights

_ = NO_ITEM


def replay_of(job, fragments):
    config = job.config.replay.model_copy(update={"prioritized": False})
    replay = ReplayBuffer(job.spec, config, algorithm_of(job).view(), 0)
    for fragment in fragments:
        replay.add(fragment)
    return replay


def transitions(job, fragments):
    """([episode, step], reward, discount, [episode, step] bootstrapped from) of each item."""
    batch = every_item(replay_of(job, fragments)).batch
    columns = (batch.obs["obs"], batch.reward, batch.discount, batch.next_obs["obs"])
    return list(zip(*(column.tolist() for column in columns), strict=True))


def test_a_time_limit_bootstraps_from_the_true_final_observation():
    job = make_job(env=counter_env(length=99, max_episode_steps=4))
    assert transitions(job, [EnvRunner(job, 0).sample()]) == [
        ([0, 0], 1 + 2 / 2 + 3 / 4, 0.125, [0, 3]),
        ([0, 1], 2 + 3 / 2 + 4 / 4, 0.125, [0, 4]),
        ([0, 2], 3 + 4 / 2, 0.25, [0, 4]),
        ([0, 3], 4, 0.5, [0, 4]),
    ]


@pytest.mark.parametrize("limit", [4, 99], ids=["at the time limit", "before it"])
def test_a_termination_bootstraps_from_nothing(limit):
    job = make_job(env=counter_env(length=4, max_episode_steps=limit))
    items = transitions(job, [EnvRunner(job, 0).sample()])
    assert [(reward, discount) for _obs, reward, discount, _next in items] == [(2.75, 0.125), (4.5, 0), (5, 0), (4, 0)]


@pytest.mark.parametrize("fragment_length", [1, 2, 5, 18])
def test_every_step_becomes_one_item_wherever_fragments_are_cut(fragment_length):
    job = make_job(env=counter_env(length=4), cluster={"rollout_fragment_length": fragment_length})
    runner = EnvRunner(job, 0)
    items = transitions(job, [runner.sample() for _row in range(0, 18, fragment_length)])
    assert [item[0] for item in items[:12]] == [[episode, step] for episode in range(3) for step in range(4)]
    assert [item[1] for item in items[:12]] == [2.75, 4.5, 5, 4] * 3


def test_the_autoreset_step_is_no_transition_and_no_env_step():
    job = make_job(env=counter_env(length=2) | {"info_keys": ["step"]}, algorithm={"n_step": 1})
    fragment = EnvRunner(job, 0).sample()
    assert fragment.final[:, 0].tolist() == [0, 0, 1, 0, 0, 1, 0, 0]
    assert fragment.first[:, 0].tolist() == [1, 0, 0, 1, 0, 0, 1, 0]
    assert fragment.env_steps == replay_of(job, [fragment]).storage.env_steps == 6
    assert (fragment.tally.lengths, fragment.tally.returns) == ([2, 2, 2], [3, 3, 3])
    assert fragment.tally.means()[metrics.INFO_PREFIX + "step"] == 1.5
    assert [(obs, next_obs) for obs, _reward, _discount, next_obs in transitions(job, [fragment])] == [
        ([0, 0], [0, 1]),
        ([0, 1], [0, 2]),
        ([1, 0], [1, 1]),
        ([1, 1], [1, 2]),
        ([2, 0], [2, 1]),
    ]


def test_no_window_joins_a_dead_runners_last_steps_to_its_successors_first():
    job = make_job(env=counter_env(length=99), cluster={"rollout_fragment_length": 4})
    fragments = [EnvRunner(job, 0).sample(), EnvRunner(job, 0).sample()]
    assert transitions(job, fragments) == [([0, 0], 2.75, 0.125, [0, 3])] * 2


def test_rewards_are_clipped_for_learning_and_raw_in_the_reported_return():
    job = make_job(env=counter_env(length=3, scale=-0.5), algorithm={"clip_rewards": True})
    fragment = EnvRunner(job, 0).sample()
    assert fragment.reward[:3, 0].tolist() == [-0.5, -1, -1]
    assert fragment.tally.returns == [-3, -3]


@pytest.mark.parametrize(
    ("kwargs", "errors"),
    [({"length": 4}, [4.25, 3.5, 3, 4]), ({"length": 99, "max_episode_steps": 4}, [4.25, 2.5, 1, 0])],
    ids=["termination", "time limit"],
)
def test_a_first_priority_is_the_absolute_n_step_error(kwargs, errors):
    job = make_job(env=counter_env(**kwargs))
    fragment = EnvRunner(job, 0).sample(Weights(0, constant_q(algorithm_of(job), [8, 8])))
    assert fragment.priority[:, 0].tolist() == [_, _, _, *errors, _]


@pytest.mark.parametrize("n_step", [1, 3, 7])
def test_the_runners_first_priority_equals_the_learners_on_equal_weights(n_step):
    job = make_job(
        env=gym_env("CartPole-v1", max_episode_steps=9),
        algorithm={"n_step": n_step, "gamma": 0.9},
        cluster={"num_envs_per_env_runner": 3, "rollout_fragment_length": 5},
    )
    runner, learner = EnvRunner(job, 0), Learner(algorithm_of(job), seed=1)
    fragments = [runner.sample(Weights(0, learner.get_weights())) for _fragment in range(12)]
    assert 0 < sum(f.terminated.sum() for f in fragments) < sum(f.final.sum() for f in fragments)  # both kinds of end

    sample = every_item(replay_of(job, fragments))
    fragment, env, row = np.unravel_index(sample.keys, (12, 3, 5))
    first = np.concatenate([f.priority for f in fragments])
    assert len(sample.keys) == np.count_nonzero(first != NO_ITEM)
    assert first[5 * fragment + row + n_step, env] == pytest.approx(learner.update(sample, metrics.Tally()), abs=1e-5)


def test_the_epsilon_ladder_spreads_over_all_environments_of_all_runners():
    algorithm = algorithm_of(make_job())
    even, odd = (algorithm.epsilons(ladder_ranks(index, 2, 4)) for index in range(2))
    assert even == pytest.approx([0.4, 0.064, 0.01024, 0.0016384])
    assert odd == pytest.approx([0.16, 0.0256, 0.004096, 0.00065536])


def test_a_lone_environment_has_an_epsilon_that_explores():
    assert algorithm_of(make_job()).epsilons(ladder_ranks(0, 1, 1)) == pytest.approx([0.1109], abs=1e-4)


@pytest.mark.parametrize(("index", "epsilons"), [(0, [0.8, 0.2]), (1, [0.4, 0.1])])
def test_each_environment_explores_at_its_own_epsilon(index, epsilons):
    job = make_job(
        env=gym_env("builders:Bandit-v0", actions=100),
        algorithm={"epsilon_base": 0.8, "epsilon_alpha": np.log(0.1) / np.log(0.8) - 1},
        cluster={"num_env_runners": 2, "num_envs_per_env_runner": 2, "rollout_fragment_length": 1000},
    )
    fragment = EnvRunner(job, index).sample(Weights(0, constant_q(algorithm_of(job), np.arange(100))))
    assert (fragment.action != 99).mean(0) == pytest.approx(epsilons, abs=0.045)


def test_runners_share_no_seed_and_repeat_with_the_runs_seed():
    def fragment(seed, index):
        cluster = {"num_env_runners": 3, "num_envs_per_env_runner": 4}
        job = make_job(seed=seed, env=gym_env("Acrobot-v1"), algorithm={"epsilon_base": 1}, cluster=cluster)
        return EnvRunner(job, index).sample()

    fragments = [fragment(seed, index) for seed in range(2) for index in range(3)]
    assert len({start.tobytes() for f in fragments for start in f.obs["obs"][0]}) == 24
    assert len({f.action.tobytes() for f in fragments}) == 6
    assert np.array_equal(fragment(0, 0).obs["obs"], fragments[0].obs["obs"])


def test_a_runner_acts_with_the_last_weights_that_it_was_given():
    job = make_job(algorithm={"epsilon_base": 0})
    runner, algorithm = EnvRunner(job, 0), algorithm_of(job)
    requests = [Weights(5, constant_q(algorithm, [0, 1])), None, Weights(9, constant_q(algorithm, [1, 0]))]
    fragments = [runner.sample(weights) for weights in requests]
    assert [(f.version, f.offset, f.action.mean()) for f in fragments] == [(5, 0, 1), (5, 8, 1), (9, 16, 0)]


def test_nan_q_values_are_a_divergence():
    job = make_job()
    with pytest.raises(DivergedError, match="Q-values are NaN"):
        EnvRunner(job, 0).sample(Weights(0, constant_q(algorithm_of(job), [np.nan, 0])))


def test_an_info_key_that_is_no_number_is_named():
    with pytest.raises(RunError, match=r"info\['text'\] is not a number"):
        EnvRunner(make_job(env=counter_env() | {"info_keys": ["text"]}), 0).sample()
