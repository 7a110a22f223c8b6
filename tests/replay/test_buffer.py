"""Priorities, importance weights and memory."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from builders import every_item, make_fragment, pixel_spec, replay_config

from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.sizes import expected_row_bytes
from rlpipe.replay.views import TransitionView
from rlpipe.spec.fragment import NO_ITEM
from rlpipe.spec.spaces import EnvSpec, ObsPart

SPEC = pixel_spec()


def replay_with(priorities, spec=SPEC, seed=0, **config):
    """One-step items with the keys 0, 1, 2 and so on."""
    replay = ReplayBuffer(spec, replay_config(**config), TransitionView(1, 0.5), seed)
    rows = len(priorities) + 1
    replay.add(make_fragment(spec, "." * rows, range(rows), priority=[NO_ITEM, *priorities]))
    return replay


def draws(replay, size):
    """Draws by key. The draws are stratified, so the counts are exact where `size` divides evenly."""
    keys, counts = np.unique(replay.sample(size).keys, return_counts=True)
    return dict(zip(keys.tolist(), counts.tolist(), strict=True))


def test_alpha_is_applied_once_to_a_first_priority():
    assert draws(replay_with([1, 16, 81], alpha=0.5), 140) == {0: 10, 1: 40, 2: 90}


def test_alpha_is_applied_once_to_an_updated_priority():
    replay = replay_with([1, 1, 16], alpha=0.5)
    replay.update_priorities(np.array([0]), np.array([81], np.float32))
    assert draws(replay, 140) == {0: 90, 1: 10, 2: 40}


def test_single_draws_follow_the_priorities_too():
    replay = replay_with([1, 16, 81], alpha=0.5)
    keys = [replay.sample(1).keys[0] for _ in range(1000)]
    assert np.bincount(keys) / 1000 == pytest.approx([1 / 14, 4 / 14, 9 / 14], abs=0.04)


@pytest.mark.parametrize(("beta", "expected"), [(0, [1, 1, 1]), (0.5, [1, 1 / 2, 1 / 3]), (1, [1, 1 / 4, 1 / 9])])
def test_importance_weights_undo_the_sampling_probability_to_the_power_beta(beta, expected):
    assert every_item(replay_with([1, 16, 81], alpha=0.5, beta=beta)).weights.tolist() == pytest.approx(expected)


def test_batches_that_are_drawn_together_are_each_stratified_and_weighted_alone():
    replay = replay_with([1, 16, 81], alpha=0.5, beta=1)
    for batch in replay.sample(14, batches=3).split(3):
        assert batch.keys.tolist() == [0] + [1] * 4 + [2] * 9
        assert batch.weights.tolist() == pytest.approx([1] + [1 / 4] * 4 + [1 / 9] * 9)
    singles = replay.sample(1, batches=50).split(50)
    assert {(each.keys[0], each.weights[0]) for each in singles} == {(0, 1), (1, 1), (2, 1)}
    stored = every_item(replay).batch
    for each in singles:
        assert each.batch.reward.tolist() == stored.reward[each.keys].tolist()
        assert each.batch.next_obs["obs"].tolist() == stored.next_obs["obs"][each.keys].tolist()


def test_a_uniform_replay_ignores_priorities():
    replay = replay_with([1, 16, 81], prioritized=False)
    replay.update_priorities(np.array([0]), np.array([1000.0]))
    assert draws(replay, 30) == {0: 10, 1: 10, 2: 10}
    assert every_item(replay).weights.tolist() == [1, 1, 1]


def test_an_item_without_error_can_still_be_drawn():
    assert draws(replay_with([0, 1], alpha=0.5), 1001) == {0: 1, 1: 1000}


def test_a_late_priority_does_not_reach_the_item_that_took_its_slot():
    replay = replay_with([1, 1, 1], capacity=4, alpha=1)
    replay.add(make_fragment(SPEC, "..", [4, 5], priority=[1, 1], offset=4, first=False))
    replay.update_priorities(np.array([0, 2]), np.array([100.0, 3.0]))  # key 4 now has key 0's slot
    assert draws(replay, 50) == {2: 30, 3: 10, 4: 10}


def test_a_late_priority_does_not_revive_an_item_that_lost_a_frame():
    spec = pixel_spec(stack=2)
    replay = replay_with([1, 1, 1], spec, capacity=4, alpha=1)
    replay.add(make_fragment(spec, ".", [4], priority=[1], offset=4, first=False))
    replay.update_priorities(np.array([1]), np.array([100.0]))  # its own row is still stored, the one before is not
    assert draws(replay, 20) == {2: 10, 3: 10}


@pytest.mark.parametrize("bad", [np.nan, np.inf, -0.5])
def test_a_priority_that_is_nan_infinite_or_negative_is_refused_and_changes_nothing(bad):
    replay = replay_with([1, 3], alpha=1)
    with pytest.raises(ValueError, match="priorities must be finite"):
        replay.update_priorities(np.array([0, 1]), np.array([5, bad]))
    with pytest.raises(ValueError, match="priorities must be finite"):
        replay.add(make_fragment(SPEC, "..", [3, 4], priority=[5, bad], offset=3, first=False))
    assert replay.storage.num_rows == 3
    assert draws(replay, 40) == {0: 10, 1: 30}


def test_the_seed_decides_the_draws():
    first, again, other = (replay_with([1] * 100, seed=seed).sample(8).keys.tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_a_fragment_larger_than_the_replay_is_refused():
    with pytest.raises(ValueError, match="5 rows does not fit a replay of 4"):
        replay_with([1, 1, 1, 1], capacity=4)


def test_each_step_and_each_frame_is_stored_once():
    frames = ObsPart(name="obs", kind="image", source_shape=(4, 84, 84), dtype="uint8", channels_first=True, stack=4)
    spec = EnvSpec(parts=(frames,), actions=SPEC.actions)
    config = replay_config(capacity=1000, compress_frames=False)
    replay_with([1], spec)  # compiling allocates too
    tracemalloc.start()
    try:
        replay = ReplayBuffer(spec, config, TransitionView(3, 0.5), 0)
        for offset in range(0, 3000, 100):
            priority = [1] * 100
            replay.add(make_fragment(spec, "." * 100, range(100), priority=priority, offset=offset, first=not offset))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1000 * 84 * 84 < held < 1000 * (84 * 84 + 100)
    assert replay.nbytes == 1000 * expected_row_bytes(spec, config) == pytest.approx(held, rel=0.01)


def test_checking_a_run_does_not_load_numba():
    script = """
import sys, rlpipe.api.train, rlpipe.config.compose as composing, rlpipe.config.preflight as preflight
for algorithm in ("apex_dqn", "r2d2"):
    preflight.prepare(*composing.compose([f"algorithm={algorithm}"]), print)
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
