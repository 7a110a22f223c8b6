"""Frame stacks and n-step windows, on streams small enough to work out on paper."""

import numpy as np
import pytest
from builders import RETURN_VECTORS, every_item, make_fragment, pixel_spec, replay_config

from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.views import TransitionView
from rlpipe.spec.fragment import NO_ITEM

_ = NO_ITEM


def make_replay(spec, n_step, gamma=0.5, capacity=100):
    return ReplayBuffer(spec, replay_config(capacity=capacity), TransitionView(n_step, gamma), 0)


def items(replay):
    """(stack, reward, discount, next stack) of each item, oldest first."""
    batch = every_item(replay).batch
    columns = (batch.obs["obs"].flatten(1), batch.reward, batch.discount, batch.next_obs["obs"].flatten(1))
    return list(zip(*(column.tolist() for column in columns), strict=True))


def test_a_short_window_before_a_time_limit_is_discounted_by_gamma_to_the_k():
    spec = pixel_spec()
    replay = make_replay(spec, n_step=3)
    replay.add(make_fragment(spec, "....F..", [1, 2, 4, 8, 9, 50, 60], priority=[_, _, _, 1, 1, 1, 1]))
    assert items(replay) == [([1], 3, 0.125, [8]), ([2], 6, 0.125, [9]), ([4], 8, 0.25, [9]), ([8], 8, 0.5, [9])]


def test_a_window_that_meets_a_termination_has_no_discount_and_no_later_reward():
    spec = pixel_spec()
    replay = make_replay(spec, n_step=3)
    replay.add(make_fragment(spec, "...TF..", [1, 2, 4, 8, 9, 50, 60], priority=[_, _, _, 1, 1, 1, 1]))
    assert items(replay) == [([1], 3, 0.125, [8]), ([2], 6, 0, [9]), ([4], 8, 0, [9]), ([8], 8, 0, [9])]


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_frame_stack_never_reaches_into_the_previous_episode(dtype):
    spec = pixel_spec(stack=4, dtype=dtype)
    replay = make_replay(spec, n_step=1)
    replay.add(make_fragment(spec, ".TF...", [1, 2, 3, 200, 201, 202], priority=[_, 1, 1, _, 1, 1]))
    assert items(replay) == [
        ([0, 0, 0, 1], 1, 0.5, [0, 0, 1, 2]),
        ([0, 0, 1, 2], 2, 0, [0, 1, 2, 3]),
        ([0, 0, 0, 200], 200, 0.5, [0, 0, 200, 201]),
        ([0, 0, 200, 201], 201, 0.5, [0, 200, 201, 202]),
    ]


def test_stacks_and_windows_never_join_the_newest_rows_to_the_oldest_at_the_rings_seam():
    spec = pixel_spec(stack=2)
    replay = make_replay(spec, n_step=2, capacity=6)
    replay.add(make_fragment(spec, "....", [1, 2, 3, 4], priority=[_, _, 1, 1]))
    replay.add(make_fragment(spec, "....", [5, 6, 7, 8], priority=[1, 1, 1, 1], offset=4, first=False))
    # The ring holds 7 8 3 4 5 6: frame 3 has lost the frame before it, and 7 and 8 await their windows.
    assert items(replay) == [([3, 4], 6.5, 0.25, [5, 6]), ([4, 5], 8, 0.25, [6, 7]), ([5, 6], 9.5, 0.25, [7, 8])]


def test_stacks_and_windows_never_cross_a_runners_restart():
    spec = pixel_spec(stack=2)
    replay = make_replay(spec, n_step=2)
    replay.add(make_fragment(spec, "...", [1, 2, 3], priority=[_, _, 1]))
    # The top two priorities claim items that would start before the restart.
    replay.add(make_fragment(spec, "...", [10, 20, 30], priority=[1, 1, 1], offset=0))
    assert items(replay) == [([0, 1], 2, 0.25, [2, 3]), ([0, 10], 20, 0.25, [20, 30])]


def test_stacks_and_windows_never_cross_a_lost_fragment():
    spec = pixel_spec(stack=2)
    replay = make_replay(spec, n_step=1)
    replay.add(make_fragment(spec, "..", [1, 2], priority=[_, 1]))
    replay.add(make_fragment(spec, "...", [5, 6, 7], priority=[1, 1, 1], offset=4, first=False))
    assert items(replay) == [([0, 1], 1, 0.5, [1, 2]), ([5, 6], 6, 0.5, [6, 7])]


def test_a_stream_continues_past_another_runners_rows():
    spec = pixel_spec(stack=2)
    replay = make_replay(spec, n_step=1)
    replay.add(make_fragment(spec, "..", [1, 2], priority=[_, 1]))
    replay.add(make_fragment(spec, "..", [50, 60], runner=1))
    replay.add(make_fragment(spec, "..", [3, 4], priority=[1, 1], offset=2, first=False))
    assert items(replay) == [([0, 1], 1, 0.5, [1, 2]), ([1, 2], 2, 0.5, [2, 3]), ([2, 3], 3, 0.5, [3, 4])]


@pytest.mark.parametrize(("n", "expected"), RETURN_VECTORS["n_step_return"].items())
def test_transitions_give_rlaxs_n_step_returns(n, expected):
    n, spec, inputs = int(n), pixel_spec(), RETURN_VECTORS["inputs"]
    # Frames are state numbers. State 6 is both terminal and a start, and the vectors end like a time limit.
    rows, states = ".....TF...F" + "." * n, [0, 1, 2, 3, 4, 5, 6, 6, 7, 8, 9] + [0] * n
    reward = np.array([*inputs["reward"], 0])[states]
    priority = [_] * n + [_ if row == "F" else 1 for row in rows[:-n]]
    replay = make_replay(spec, n, gamma=0.97)
    replay.add(make_fragment(spec, rows, states, reward=reward, priority=priority))
    returns = [reward + discount * inputs["value"][state] for _obs, reward, discount, (state,) in items(replay)]
    assert returns == pytest.approx(expected, abs=1e-5)
