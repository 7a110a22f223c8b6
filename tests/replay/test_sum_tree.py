import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlpipe.replay.sum_tree import SumTree


def tree_of(masses):
    tree = SumTree(len(masses))
    tree.set(np.arange(len(masses)), np.array(masses, float))
    return tree


def test_each_slot_owns_its_stretch_of_the_running_sum():
    tree = tree_of([0, 1, 0, 2, 3, 0])
    assert tree.total == 6
    assert tree.find(np.array([0, 0.99, 1, 2.99, 3, 5.99])).tolist() == [1, 1, 3, 3, 4, 4]


@pytest.mark.parametrize("size", [3, 9, 65, 600])
def test_a_target_at_or_past_the_total_finds_the_last_slot_with_mass(size):
    tree = tree_of([0.1] * (size - 1) + [0])
    assert tree.find(np.array([tree.total, tree.total * 1.001])).tolist() == [size - 2] * 2


def test_huge_masses_that_came_and_went_leave_no_drift():
    rng, tree = np.random.default_rng(0), SumTree(1000)
    for _ in range(300):
        tree.set(rng.integers(1000, size=64), 10 ** rng.uniform(-8, 12, 64))
    tree.set(np.arange(1000), np.where(np.arange(1000) == 617, 1e-9, 0))
    assert tree.total == 1e-9
    assert set(tree.find(np.linspace(0, 1e-9, 50)).tolist()) == {617}


def test_a_small_mass_is_not_lost_beside_a_large_one():
    tree = tree_of([2**30, 1, 2**30])  # float32 would round the 1 away
    assert tree.total == 2**31 + 1
    assert tree.find(np.array([2**30 + 0.5])).tolist() == [1]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    size=st.sampled_from([1, 2, 7, 8, 9, 63, 64, 65, 513]),
    updates=st.lists(st.lists(st.tuples(st.integers(0, 512), st.integers(0, 5)), max_size=12), min_size=1, max_size=6),
)
def test_the_tree_agrees_with_a_list(size, updates):
    tree, masses = SumTree(size), [0] * size
    for update in updates:
        slots = [slot % size for slot, _ in update]
        tree.set(np.array(slots, np.int64), np.array([mass for _, mass in update], float))
        for slot, mass in update:
            masses[slot % size] = mass
        owners = [slot for slot, mass in enumerate(masses) for _ in range(mass)]
        assert tree.total == len(owners)
        assert tree.find(np.arange(len(owners), dtype=float)).tolist() == owners
