"""The replay against plain Python lists, with runners that interleave, restart and lose fragments."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
from builders import every_item, pixel_spec, replay_config
from hypothesis import given, settings
from hypothesis import strategies as st

from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.views import TransitionView
from rlpipe.spec.fragment import NO_ITEM, Fragment

GAMMA = 0.5


@dataclass
class Row:
    frame: int
    action: int
    reward: int
    priority: int
    first: bool
    terminated: bool
    ends: bool  # the next row is final
    final: bool
    key: int = -1  # until it reaches the replay


class Runner:
    def __init__(self, index, width, rng):
        self.index, self.rng = index, rng
        self.streams = [[] for _ in range(width)]

    def produce(self, length, n_step):
        """A fragment, and its rows in the order in which the replay numbers them."""
        offset = len(self.streams[0])
        for stream in self.streams:
            for _ in range(length):
                stream.append(self._after(stream[-1] if stream else None))
        times = range(offset, offset + length)

        def column(name):
            return np.array([[getattr(stream[t], name) for stream in self.streams] for t in times])

        def priority(stream, start):
            return NO_ITEM if start < 0 or stream[start].final else stream[start].priority

        fields = {name: column(name) for name in ("action", "reward", "first", "terminated", "final")}
        priorities = np.array([[priority(stream, t - n_step) for stream in self.streams] for t in times], float)
        fragment = Fragment(self.index, offset, 0, {"obs": column("frame")}, priority=priorities, **fields)
        return fragment, [row for stream in self.streams for row in stream[offset:]]

    def _after(self, previous):
        rng = self.rng
        final = previous is not None and previous.ends
        ends = not final and rng.random() < 0.2
        numbers = rng.randint(1, 255), rng.randint(0, 999), rng.randint(-9, 9), rng.randint(1, 4)
        return Row(*numbers, previous is None or previous.final, ends and rng.random() < 0.5, ends, final)


def frames_at(stream, t, stack):
    """The rows of the stack that ends at row t."""
    rows = [stream[t]]
    while len(rows) < stack and not rows[0].first:
        rows.insert(0, stream[t - len(rows)])
    return rows


def expected_items(streams, oldest, stack, n_step):
    """key -> (its first row, the transition)"""

    def padded(rows):
        return [0] * (stack - len(rows)) + [row.frame for row in rows]

    items = {}
    for stream in streams:
        for t, row in enumerate(stream[:-n_step]):
            frames = frames_at(stream, t, stack)
            if row.final or any(needed.key < oldest for needed in frames + stream[t : t + n_step + 1]):
                continue
            k = next((k for k in range(1, n_step) if stream[t + k].final), n_step)
            reward = sum(GAMMA**i * stream[t + i].reward for i in range(k))
            discount = 0 if stream[t + k - 1].terminated else GAMMA**k
            next_frames = frames_at(stream, t + k, stack)
            items[row.key] = row, (padded(frames), row.action, reward, discount, padded(next_frames))
    return items


@settings(derandomize=True, database=None, deadline=None, max_examples=160)
@given(
    stack=st.sampled_from([1, 2, 4]),
    n_step=st.integers(1, 4),
    width=st.integers(1, 3),
    capacity=st.integers(18, 70),
    seed=st.integers(0, 1000),
    device=st.sampled_from([None, "cpu"]),
    events=st.lists(
        st.tuples(
            st.sampled_from([0, 0, 1, 2]), st.integers(1, 6), st.sampled_from(["send"] * 6 + ["restart", "lose"])
        ),
        min_size=10,
        max_size=25,
    ),
)
def test_the_replay_holds_exactly_the_whole_items_at_their_priorities(
    stack, n_step, width, capacity, seed, device, events
):
    rng, spec = random.Random(seed), pixel_spec(stack)
    config = replay_config(capacity=capacity, alpha=1, beta=1)
    replay = ReplayBuffer(spec, config, TransitionView(n_step, GAMMA), 0, device=device)
    runners, streams, stored = {}, [], []
    for index, length, event in events:
        if index not in runners or event == "restart":
            runners[index] = Runner(index, width, rng)
            streams += runners[index].streams
        elif event == "lose":
            runners[index].produce(length, n_step)
        fragment, rows = runners[index].produce(length, n_step)
        fragment.obs["obs"] = fragment.obs["obs"].reshape(length, width, *spec.parts[0].stored_shape)
        replay.add(fragment)
        for row in rows:
            row.key = len(stored)
            stored.append(row)
        oldest = max(0, len(stored) - capacity)
        expected = dict(sorted(expected_items(streams, oldest, stack, n_step).items()))

        # Any key may come back: of a live item, of one that has left, or of a row that is no item.
        late = {rng.randrange(len(stored)): rng.randint(1, 4) for _ in range(4)}
        replay.update_priorities(np.array(list(late)), np.array(list(late.values()), float))
        for key in late.keys() & expected.keys():
            stored[key].priority = late[key]

        assert replay.storage.env_steps == sum(not row.final for row in stored[oldest:])
        assert replay.has_items == bool(expected)
        if expected:
            sample = every_item(replay, draws=8 * capacity)
            batch = sample.batch
            stacks, next_stacks = batch.obs["obs"].flatten(1), batch.next_obs["obs"].flatten(1)
            columns = [column.tolist() for column in (stacks, batch.action, batch.reward, batch.discount, next_stacks)]
            assert sample.keys.tolist() == list(expected)
            assert list(zip(*columns, strict=True)) == [transition for _, transition in expected.values()]
            priorities = np.array([row.priority for row, _ in expected.values()])
            assert sample.weights == pytest.approx(priorities.min() / priorities)
