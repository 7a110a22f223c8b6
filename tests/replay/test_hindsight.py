"""The hindsight view, against literal values and against plain Python lists."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
from builders import replay_config
from hypothesis import given, settings
from hypothesis import strategies as st

from rlpipe.replay.archive import Archive
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.demonstrations import TaughtShard
from rlpipe.replay.hindsight import HindsightView
from rlpipe.replay.views import TransitionView
from rlpipe.sources.episodes import Episodes
from rlpipe.sources.goals import ACHIEVED, DESIRED, GoalMethod, Goals
from rlpipe.spec.fragment import NO_ITEM, Fragment
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import DiscreteActions, EnvSpec, ObsPart
from rlpipe.store.buckets import Store

GAMMA = 0.5
PARTS = tuple(ObsPart(name=name, kind="vector", source_shape=(1,), dtype="float32") for name in (ACHIEVED, DESIRED))
FRAMES = ObsPart(name="obs/frames", kind="image", source_shape=(1, 1, 2), dtype="uint8", stack=2)
SPEC = EnvSpec(parts=(*PARTS, FRAMES), actions=DiscreteActions(sizes=(2,), starts=(0,)))


def method(function, parts=PARTS):
    return GoalMethod("compute_reward", function, "batch", {}, parts, (np.float32, np.float32))


def sparse_goals(ends, terminated=None):
    """A step pays 0 at its goal, and otherwise -1."""
    reward = method(lambda achieved, desired, info: (achieved == desired).all(-1) - 1.0)
    return Goals(reward, terminated, reward_at_goal=0, votes_for_end=0.5 if ends else -0.5)


def replay_of(goals, n_step=3, choose=None, capacity=100, learning_reward=lambda reward: reward, device=None):
    replay = ReplayBuffer(
        SPEC, replay_config(capacity=capacity, alpha=1), TransitionView(n_step, GAMMA), 0, None, device
    )
    replay.view = HindsightView(replay.view, goals, learning_reward, replay.rng)
    if choose:
        replay.view.choose = lambda available, rng: choose(available)
    return replay


def fragment(rows, places, goal=9, reward=None, n_step=3, offset=0, runner=0):
    """One stream. In `rows`, "." is a step, "T" a step that terminates, and "F" an episode's last observation."""
    letters, places = np.array(list(rows))[:, None], np.array(places, np.float32)[:, None, None]
    final = letters == "F"
    obs = {
        ACHIEVED: places,
        DESIRED: np.zeros_like(places) + np.reshape(goal, (-1, 1, 1)),
        FRAMES.name: places[..., None],
    }
    reward = np.where(final, 0, -1 if reward is None else np.array(reward)[:, None])
    first = np.concatenate([[[offset == 0]], final[:-1]])
    priority = np.where(np.concatenate([np.full((n_step, 1), offset == 0), final])[: len(final)], NO_ITEM, 0.001)
    return Fragment(runner, offset, 0, obs, final * 0, reward, first, letters == "T", final, priority)


def item(rows, places, ahead, ends=False, start=0, goals=None, **options):
    """The item at `start`, with the goal from so many steps ahead."""
    reward = {"learning_reward": options.pop("learning_reward")} if "learning_reward" in options else {}
    replay = replay_of(goals or sparse_goals(ends), choose=lambda available: available * 0 + ahead, **reward)
    replay.add(fragment(rows, places, **options))
    batch = replay.view.gather(replay.storage, np.array([start]), None)
    shown = batch.obs[DESIRED], batch.next_obs[DESIRED], batch.reward, batch.discount, batch.next_obs[ACHIEVED]
    return dict(zip(("goal", "next_goal", "reward", "discount", "next_place"), (x.item() for x in shown), strict=True))


@pytest.mark.parametrize(("paid", "new_goal"), [([-1, -1, -1, 0], 1), ([-1, 0, 0, 0], 9)])
def test_hindsight_ends_once_real_steps_pay_other_rewards_than_compute_reward(paid, new_goal):
    goals = sparse_goals(ends=False)
    goals.is_exact = True
    replay = replay_of(goals, choose=np.ones_like)
    replay.add(fragment("...F", [0, 1, 2, 3], reward=paid))
    replay.view.gather(replay.storage, np.zeros(200, int), None)
    assert replay.view.gather(replay.storage, np.array([0]), None).obs[DESIRED].item() == new_goal


def test_both_observations_get_the_new_goal():
    assert item(".....F", range(6), 5) == {
        "goal": 5,
        "next_goal": 5,
        "reward": -1.75,
        "discount": 0.125,
        "next_place": 3,
    }


def test_an_item_without_a_new_goal_keeps_its_own():
    assert item(".....F", range(6), 0) == {
        "goal": 9,
        "next_goal": 9,
        "reward": -1.75,
        "discount": 0.125,
        "next_place": 3,
    }


@pytest.mark.parametrize(("ahead", "reward"), [(1, 0 - 0.5 - 0.25), (2, -1 + 0 - 0.25), (3, -1 - 0.5 + 0)])
def test_each_of_the_n_rewards_is_for_the_new_goal_and_for_what_was_achieved_after_its_step(ahead, reward):
    assert item(".....F", range(6), ahead)["reward"] == reward


def test_a_new_goal_that_ends_the_episode_ends_the_return():
    assert item(".....F", range(6), 2, ends=True) == {
        "goal": 2,
        "next_goal": 2,
        "reward": -1,
        "discount": 0,
        "next_place": 2,
    }


@pytest.mark.parametrize(
    ("distances", "terminated", "ends"),
    [
        ([5, 2, 1], [False, False, True], [True, True, False, False]),
        ([5, 2, 3], [False, False, True], [False] * 4),  # a crash, further from the goal than a step that went on
        ([5, 2, 1], [False, False, False], [False] * 4),
        ([5], [True], [False] * 4),
    ],
)
def test_a_dense_reward_ends_the_episode_nearer_to_the_goal_than_any_real_step_went_on(distances, terminated, ends):
    goals = Goals(method(lambda achieved, desired, info: -np.abs(achieved - desired).sum(-1)), reward_at_goal=0)
    real = np.float32(distances)[:, None]
    goals.judge_real(real, 0 * real, np.array(terminated))
    assert goals.judge(np.float32([[0], [1.5], [2], [4]]), np.zeros((4, 1), "f"))[1].tolist() == ends


def test_no_end_near_the_goal_is_inferred_where_steps_pay():
    goals = Goals(method(lambda achieved, desired, info: 9 - np.abs(achieved - desired).sum(-1)), reward_at_goal=9)
    goals.judge_real(np.float32([[2], [1]]), np.zeros((2, 1), "f"), np.array([False, True]))
    assert not goals.judge(np.float32([[1]]), np.float32([[0]]))[1].item()


def test_an_end_that_the_old_goal_caused_is_undone():
    strays = method(lambda achieved, desired, info: np.abs(achieved - desired).sum(-1) >= 3)
    found = item(".TFFF", [0, 1, 2, 2, 2], 1, goal=-1, goals=sparse_goals(False, strays))
    assert (found["reward"], found["discount"], found["next_place"]) == (-0.5, 0.25, 2)


def test_a_crash_keeps_its_penalty_and_its_end():
    found = item(".TFFF", [0, 1, 2, 2, 2], 1, reward=[-1, -6, 0, 0, 0])
    assert (found["reward"], found["discount"]) == (0 - 0.5 * 6, 0)


def test_the_reward_for_a_goal_that_was_replaced_within_the_step_does_not_carry_over():
    assert item("....F", range(5), 4, goal=[1, 9, 9, 9, 9], reward=[0, -1, -1, -1, 0])["reward"] == -1.75


def test_new_rewards_pass_through_learning_reward():
    found = item(".....F", range(6), 2, reward=[2] * 6, learning_reward=lambda reward: 3 * reward + 5)
    assert found["reward"] == 2 + 0.5 * 5 + 0.25 * 2


@pytest.mark.parametrize(("rows", "guess", "discount"), [("....F", True, 0.125), ("..TFF", False, 0)])
def test_a_real_step_at_its_goal_corrects_the_guess_about_the_end(rows, guess, discount):
    assert item(rows, range(5), 1, ends=guess, goal=3, reward=[-1, -1, 0, -1, 0])["discount"] == discount


def goals_drawn(replay, slot, draws=2000):
    goals = replay.view.gather(replay.storage, np.full(draws, slot), None).obs[DESIRED].numpy().ravel()
    return dict(zip(*(each.tolist() for each in np.unique(goals, return_counts=True)), strict=True))


def test_four_items_in_five_get_a_goal_from_later_in_their_own_episode():
    replay = replay_of(sparse_goals(False))
    replay.add(fragment(".....F...F", [0, 1, 2, 3, 4, 5, 20, 21, 22, 23]))
    assert goals_drawn(replay, 1) == pytest.approx(dict.fromkeys([2, 3, 4, 5, 9], 400), rel=0.15)


def test_an_episode_under_way_lends_no_goal_from_the_rows_that_it_is_about_to_overwrite():
    replay = replay_of(sparse_goals(False), capacity=8)
    replay.add(fragment("......", range(20, 26), runner=1))
    replay.add(fragment("....", range(4)))  # slots 6, 7, 0 and 1, and the other runner's rows lie behind them
    assert set(goals_drawn(replay, 6)) == {1, 2, 3, 9}
    replay.add(fragment("..", [4, 5], offset=4))
    assert set(goals_drawn(replay, 6)) == {1, 2, 3, 4, 5, 9}


def test_goals_lie_within_the_horizon():
    replay = replay_of(sparse_goals(False), capacity=1000, choose=lambda available: available)
    replay.add(fragment("." * 1000, np.arange(1000) % 256 + np.arange(1000) // 256 / 4, goal=-1))
    assert set(goals_drawn(replay, 0, draws=2)) == {0.25}


def test_a_new_item_gets_the_largest_priority_and_not_the_runners_for_the_old_goal():
    replay = replay_of(sparse_goals(False))
    replay.add(fragment("....", range(4)))
    replay.update_priorities(np.array([0]), np.array([7.0]))
    replay.add(fragment("..", [4, 5], offset=4))
    replay.update_priorities(np.array([2]), np.array([3.0]))
    assert replay.tree.leaves[:4].tolist() == [7, 7, 3, 0]


def test_a_saved_replay_gives_the_same_goals():
    saved, loaded = replay_of(sparse_goals(False)), replay_of(sparse_goals(False), capacity=50)
    saved.add(fragment("....", range(4)))
    saved.add(fragment("....", range(20, 24), runner=1))
    saved.add(fragment(".F..", [4, 5, 30, 31], offset=4))
    Archive(loaded, Store(".")).load([Archive(saved, Store(".")).save()], 0, 1)
    assert set(goals_drawn(loaded, 0)) == {1, 2, 3, 4, 5, 9}


def test_demonstrations_get_new_goals_too():
    shard = TaughtShard(replay_of(sparse_goals(True)), replay_config(demonstration_share=0.5), 400, Group(), "")
    places = np.arange(40, 43, dtype=np.float32)[:, None]
    obs = {ACHIEVED: places, DESIRED: places * 0 + 99, FRAMES.name: np.zeros((3, 1, 1, 2), np.uint8)}
    shown = Episodes(obs, np.zeros(2, int), np.full(2, -1, np.float32), np.array([2]), np.array([False]))
    shard.load_demonstrations(shown, lambda size: replay_of(None, capacity=size), lambda reward: reward, 0)
    shard.add(fragment("....", range(4)), 0)
    sample = shard.sample()
    columns = sample.batch.obs[ACHIEVED][:, 0], sample.batch.obs[DESIRED][:, 0], sample.batch.reward
    found = set(zip(*(column[sample.keys < 0].tolist() for column in columns), strict=True))
    assert found == {(40, 99, -1.5), (40, 41, 0), (40, 42, -1), (41, 99, -1), (41, 42, 0)}


def test_a_goal_that_is_an_image_reaches_compute_reward_in_its_own_layout():
    part = ObsPart(name=ACHIEVED, kind="image", source_shape=(2, 3, 3), dtype="uint8", channels_first=True)
    images = np.arange(36, dtype=np.uint8).reshape(2, 2, 3, 3)
    corner = method(lambda achieved, desired, info: achieved[:, 1, 0, 2] - desired[:, 0, 0, 1] / 2, (part, part))
    assert corner(part.arrange(images), part.arrange(images)).tolist() == [10.5, 19.5]


@dataclass
class Row:
    place: int
    goal: int
    next_place: int
    cost: int
    first: bool
    terminated: bool
    ends: bool  # the next row is final
    final: bool
    stream: list
    index: int
    key: int = -1  # until it reaches the replay

    @property
    def reward(self):
        return (self.next_place == self.goal) - 1 - self.cost


def extend(stream, rng, ends_at_goal):
    last = stream[-1] if stream else None
    first, final = last is None or last.final, last is not None and last.ends
    place, goal = (rng.randint(1, 5), rng.randint(1, 8)) if first else (last.next_place, last.goal)
    next_place = rng.randint(1, 5)
    crashes = rng.random() < 0.08 and next_place != goal
    terminated = not final and (crashes or (ends_at_goal and next_place == goal))
    ends = terminated or (not final and rng.random() < 0.08)
    stream.append(Row(place, goal, next_place, rng.randint(0, 2), first, terminated, ends, final, stream, len(stream)))


def later_rows(row):
    rows = [row]
    for later in row.stream[row.index + 1 :]:
        if rows[-1].final or later.key < 0:
            break
        rows.append(later)
    return rows[1:]


def expected(row, ahead, n_step, ends_at_goal):
    goal, reward, discount = later_rows(row)[ahead - 1].place if ahead else row.goal, 0, 1
    for _ in range(n_step):
        if row.final or not discount:
            break
        crashed = row.terminated and row.next_place != row.goal
        reward += discount * ((row.next_place == goal) - 1 - row.cost)
        discount *= 0 if crashed or (ends_at_goal and row.next_place == goal) else GAMMA
        before, row = row, row.stream[row.index + 1]
    return [goal], [goal], reward, discount, [row.place], [before.place, row.place]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    n_step=st.integers(1, 4),
    width=st.integers(1, 3),
    capacity=st.integers(18, 70),
    ends_at_goal=st.booleans(),
    seed=st.integers(0, 1000),
    device=st.sampled_from([None, "cpu"]),
    events=st.lists(
        st.tuples(st.sampled_from([0, 0, 1]), st.integers(1, 6), st.sampled_from(["send"] * 6 + ["restart", "lose"])),
        min_size=8,
        max_size=16,
    ),
)
def test_every_item_is_what_a_walk_along_its_episode_gives(n_step, width, capacity, ends_at_goal, seed, device, events):
    rng, chosen = random.Random(seed), {}

    def choose(available):
        chosen.update(available=available.tolist(), ahead=[rng.randint(0, most) for most in available.tolist()])
        return np.array(chosen["ahead"])

    replay, runners, stored = replay_of(sparse_goals(ends_at_goal), n_step, choose, capacity, device=device), {}, []
    for index, length, event in events:
        if index not in runners or event == "restart":
            runners[index] = [[] for _ in range(width)]
        streams = runners[index]
        for stream in streams * length * (2 if event == "lose" else 1):
            extend(stream, rng, ends_at_goal)
        times = range(len(streams[0]) - length, len(streams[0]))
        names = "place", "goal", "reward", "first", "terminated", "final"
        place, goal, *others = (np.array([[getattr(s[t], name) for s in streams] for t in times]) for name in names)
        obs = {ACHIEVED: place[..., None], DESIRED: goal[..., None], FRAMES.name: place[..., None, None]}
        priority = np.array([[NO_ITEM if t < n_step or s[t - n_step].final else 1.0 for s in streams] for t in times])
        replay.add(Fragment(index, times[0], 0, obs, place, *others, priority))
        for row in (stream[t] for stream in streams for t in times):
            row.key = len(stored)
            stored.append(row)
        if replay.has_items:
            sample = replay.sample(rng.choice([1, 7, 2 * capacity]))
            batch, rows = sample.batch, [stored[key] for key in sample.keys]
            assert chosen["available"] == [len(later_rows(row)) for row in rows]
            goals, arrival = (batch.obs[DESIRED], batch.next_obs[DESIRED]), batch.next_obs
            columns = *goals, batch.reward, batch.discount, arrival[ACHIEVED], arrival[FRAMES.name].flatten(1)
            wanted = [expected(*each, n_step, ends_at_goal) for each in zip(rows, chosen["ahead"], strict=True)]
            assert list(zip(*(column.tolist() for column in columns), strict=True)) == wanted
