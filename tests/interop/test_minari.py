"""From a policy's episodes to another run's batches."""

import sys
from pathlib import Path

import minari
import numpy as np
import pytest
import small
import torch
from builders import DPG, R2D2_SETTINGS, atari_env, counter_env, gym_env, make_job
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from running import train

import rlpipe
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.cli.commands import export
from rlpipe.learning.feeds import make_feed
from rlpipe.learning.loop import LearnerLoop
from rlpipe.runtime.inline import InlineRunners
from rlpipe.sources.dataset import demonstrations
from rlpipe.sources.spaces import describe_spaces
from rlpipe.spec.group import Group
from rlpipe.spec.lineup import SOLE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
COUNTER = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)


@pytest.fixture(autouse=True)
def _own_datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def shown(terminates, **changes):
    """Three steps that pay 10, 20 and 40, in an episode that no runner's Counter reaches."""
    fields = {
        "observations": np.float32([[-1 - terminates, t] for t in range(4)]),
        "actions": np.array([1, 0, 1]),
        "rewards": [10.0, 20, 40],
        "terminations": [False, False, terminates],
        "truncations": [False, False, not terminates],
    }
    return EpisodeBuffer(**fields | changes)


def record(*episodes, observations=COUNTER[0], actions=COUNTER[1]):
    minari.create_dataset_from_buffers("shown-v0", list(episodes), observation_space=observations, action_space=actions)


def taught(share=0.5, **changes):
    replay = {"demonstrations": "shown-v0", "demonstration_share": share}
    job = make_job(**{"env": counter_env(), "replay": replay, "stop": {"env_steps": 64}} | changes)
    loop = LearnerLoop(job, InlineRunners(job))
    loop.advance(np.inf)
    return loop.trainees[SOLE].feed


def test_demonstrations_have_the_returns_of_a_termination_and_of_a_time_limit():
    record(shown(True), shown(False))
    feed, found = taught(algorithm={"n_step": 2}), set()
    for sample in (feed.sample() for _ in range(50)):
        batch = sample.batch
        rows = torch.column_stack([batch.obs["obs"], batch.action, batch.reward, batch.discount, batch.next_obs["obs"]])
        assert (rows[:, 0] < 0).tolist() == (sample.keys < 0).tolist()
        found |= set(map(tuple, rows[sample.keys < 0].tolist()))
    assert found == {
        *[(-2, 0, 1, 20, 0.25, -2, 2), (-2, 1, 0, 40, 0, -2, 3), (-2, 2, 1, 40, 0, -2, 3)],
        *[(-1, 0, 1, 20, 0.25, -1, 2), (-1, 1, 0, 40, 0.25, -1, 3), (-1, 2, 1, 40, 0.5, -1, 3)],
    }


def test_a_demonstrations_sequence_has_its_burn_in_and_ends_with_its_episode():
    record(shown(True))
    feed = taught(algorithm=R2D2_SETTINGS)
    sample = next(each for each in iter(feed.sample, None) if ~1 in each.keys)
    batch, b = sample.batch, sample.keys.tolist().index(~1)
    assert batch.obs["obs"][2:6, b].tolist() == [[-2, 0], [-2, 1], [-2, 2], [-2, 3]]
    assert (batch.blank_rows[b], batch.prev_action[2:6, b].tolist()) == (2, [-1, 1, 0, 1])
    assert (batch.reward[:, b].tolist(), batch.final[:, b].tolist()) == ([20, 40, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1])
    assert batch.env_steps == (~batch.final[:4]).sum() and not batch.state[b].any()


@pytest.mark.parametrize("share", [1 / 32, [[0, 0.9], [10, 0.25]]], ids=["below one item", "scheduled"])
def test_they_take_their_share_of_batches_of_one_size(share):
    record(shown(True))
    feed = taught(share)
    keys = np.stack([feed.sample().keys for _ in range(1000)])
    assert (keys < 0).mean() == pytest.approx(0.25 if isinstance(share, list) else share, rel=0.2)


def test_they_have_priorities_of_their_own_and_outlast_the_replay():
    record(shown(True))
    feed = taught(replay={"demonstrations": "shown-v0", "capacity": 40})
    own = feed.buffer.tree.leaves.copy()
    feed.update_priorities(~np.arange(3), np.array([4.0, 9, 16]))
    assert feed.buffer.storage.oldest > 0 and (feed.buffer.tree.leaves == own).all()
    assert feed.demonstrations.tree.leaves[:4].tolist() == [2, 3, 4, 0]


def test_continuous_actions_are_counted_from_their_bounds():
    box = spaces.Box(2, 6, (1,))
    record(shown(True, actions=np.float32([[2], [5], [6]])), actions=box)
    env = gym_env("builders:AnySpaces-v0", observation_space=COUNTER[0], action_space=box)
    assert taught(algorithm=DPG, env=env).demonstrations.storage.action[:3, 0].tolist() == [-1, 0.5, 1]


@pytest.mark.parametrize("factored", [False, True])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], start=[[1, 5]]),
        spaces.Dict(a=spaces.Discrete(3, start=2), b=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(-3, 1, (2, 1))])),
    ],
    ids=str,
)
def test_encoding_undoes_decoding(space, factored):
    actions = describe_spaces(COUNTER[0], space, make_job(env={"factored_actions": factored}).config.env).actions
    ours = actions.random(np.random.default_rng(0), 20)
    np.testing.assert_allclose(actions.encode(actions.decode(ours)), ours, atol=1e-6)


@pytest.mark.parametrize(
    ("episodes", "changes", "message"),
    [
        (None, {}, "no Minari dataset's folder, and no id"),
        ([], {}, "is empty"),
        ([shown(True)], {"actions": spaces.Discrete(5)}, r"other actions: sizes=\(5,\).* sizes=\(2,\)"),
        ([], {"observations": spaces.Box(0, 1, (7,))}, r"its obs is float32 \[7\], and the environment's is .*\[2\]"),
        ([shown(True), shown(True, rewards=[0, np.nan, 0])], {}, "NaN or infinite in episode 1"),
        ([shown(True, actions=np.array([0, 2, 0]))], {}, "an action outside its space"),
        ([shown(True, observations=np.zeros((3, 2), np.float32))], {}, "one observation more"),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused(episodes, changes, message):
    if episodes is not None:
        record(*episodes, **changes)
    with pytest.raises(rlpipe.ConfigError, match=message):
        train("env=gym", "env.id=builders:Counter-v0", "replay.demonstrations=shown-v0")


def test_without_minari_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(rlpipe.ConfigError, match="`minari` extra"):
        train("replay.demonstrations=shown-v0")


def test_an_on_policy_algorithm_refuses_them():
    with pytest.raises(rlpipe.ConfigError, match="cannot learn from demonstrations"):
        train("algorithm=ppo", "replay.demonstrations=shown-v0")


def exported(*overrides, episodes=2):
    brief = ["stop.env_steps=64", "evaluation.episodes=1", "evaluation.max_episode_steps=6", *overrides]
    run_dir = train(*brief).run_dir
    export.main([str(run_dir), "--format=minari", "--out=datasets/mine-v0", f"--episodes={episodes}"])
    return run_dir, minari.MinariDataset(Path("datasets/mine-v0/data"))


def test_an_export_holds_the_policys_own_episodes_and_replaces_no_dataset():
    run_dir, _ = exported("env=gym", "env.id=builders:Counter-v0", episodes=3)
    dataset, policy = minari.load_dataset("mine-v0"), rlpipe.load_policy(run_dir)
    assert (dataset.total_episodes, dataset.total_steps) == (3, 12)
    for episode in dataset:
        assert (episode.observations[:, 1].tolist(), episode.rewards.tolist()) == ([0, 1, 2, 3, 4], [1, 2, 3, 4])
        assert episode.actions.tolist() == policy.act(episode.observations[:-1]).tolist()
        assert (episode.terminations.tolist(), episode.truncations.any()) == ([0, 0, 0, 1], False)
    with pytest.raises(rlpipe.ConfigError, match="is not empty"):
        export.main([str(run_dir), "--format=minari", "--out=datasets/mine-v0"])


@pytest.mark.parametrize(
    "task",
    [
        "algorithm=r2d2 env=gym env.id=MiniGrid-Empty-8x8-v0",
        "env=gym env.id=Taxi-v3 env.action_mask=info",
        "algorithm=sac env=pendulum",
    ],
)
def test_one_run_teaches_another_and_it_resumes(task):
    _, dataset = exported(*task.split())
    assert [episode.truncations.tolist() for episode in dataset] == [[0, 0, 0, 0, 0, 1]] * 2
    brief = ["replay.learning_starts=64", "stop.env_steps=300", "evaluation.max_episode_steps=6", "run_dir=pupil"]
    first = train(*task.split(), "replay.demonstrations=datasets/mine-v0", *brief).metrics["num_updates_lifetime"]
    assert 0 < first < rlpipe.resume("pupil", ["stop.env_steps=500"]).metrics["num_updates_lifetime"]


def test_frame_stacks_are_rebuilt_as_they_were_recorded():
    exported("env=atari", "cluster.num_envs_per_env_runner=2", "replay.capacity=20000", episodes=1)
    job = make_job(env=atari_env("pong"), replay={"demonstrations": "mine-v0"})
    (episode,), feed = demonstrations(job.config, job.spec), make_feed(algorithm_of(job), job.config, Group(), 0)
    batch = feed.buffer.view.gather(feed.demonstrations.storage, np.arange(6), None)
    np.testing.assert_array_equal(batch.obs["obs"], episode.obs["obs"][:6])


def test_a_dict_of_actions_fits_whatever_the_order_of_its_keys():
    actions = spaces.Dict([("move", spaces.Discrete(3)), ("fire", spaces.Discrete(2))])
    record(shown(True, actions={"move": np.array([2, 0, 1]), "fire": np.array([0, 1, 0])}), actions=actions)
    env = gym_env("builders:AnySpaces-v0", observation_space=COUNTER[0], action_space=actions)
    job = make_job(env=env | {"factored_actions": True}, replay={"demonstrations": "shown-v0"})
    assert next(iter(demonstrations(job.config, job.spec))).action.tolist() == [[2, 0], [0, 1], [1, 0]]


def record_the_corridor(cost):
    env, episodes = small.Corridor(cost), []
    for _ in range(10):
        first = env.reset()[0]
        obs, rewards, ends, cuts, _ = zip(*map(env.step, env.KEY), strict=True)
        rows = {"rewards": list(rewards), "terminations": list(ends), "truncations": list(cuts)}
        episodes.append(EpisodeBuffer(observations=np.array([first, *obs]), actions=env.KEY, **rows))
    record(*episodes, observations=env.observation_space, actions=env.action_space)
    return "env=gym", "env._target_=small.Corridor", "replay.demonstrations=shown-v0"


def test_the_demonstrations_prize_is_learnt_though_the_environment_has_paid_only_slight_costs(capsys):
    quick = "algorithm.lr=5e-3", "algorithm.target_update_every=10", "algorithm.gamma=0.9", "stop.env_steps=4000"
    assert train(*record_the_corridor(cost=1e-5), *quick).score.mean == pytest.approx(1, abs=1e-3)
    assert "rewards differ" not in capsys.readouterr().err


def test_demonstrations_with_other_rewards_than_the_environments_are_named(capsys):
    train(*record_the_corridor(cost=0.01))
    assert "a first step pays about -0.01 there, and between -1e-05 and -1e-05 here" in capsys.readouterr().err
