"""A mask means the same in every form that an environment may give it."""

import numpy as np
import pytest
from gymnasium import spaces

from rlpipe.spec.actions import BoxActions, DiscreteActions, FactoredActions, Leaf, MixedActions


def factored(options, *leaves):
    leaves = tuple(Leaf(path=path, shape=shape, dtype="int64") for path, shape in leaves)
    return FactoredActions(options=options, starts=(0,) * len(options), leaves=leaves)


def with_box(discrete, path):
    box = BoxActions(low=(0,), high=(1,), shape=(1,), dtype="float64")
    return MixedActions(discrete=discrete, box=box, box_leaves=(Leaf(path=path, shape=(1,), dtype="float32"),))


A, B = np.int8([1, 0, 1]), np.int8([0, 1])
ONE = DiscreteActions(sizes=(4,), starts=(0,))
MULTI = factored((3, 2), ((), (2,)))
EVEN = factored((2, 2), ((), (2,)))
GRID = factored((3, 2, 2, 3), ((), (2, 2)))
DICT = factored((3, 2), (("move",), ()), (("fire",), ()))
MIXED = with_box(factored((3, 2), ((1,), (2,))), (0,))
NESTED = with_box(factored((3, 2, 2), (("legs", 0), (2,)), (("legs", 1, "jump"), ())), ("aim",))


def gathered(masks):
    array = np.empty(len(masks), object)
    for index, mask in enumerate(masks):
        array[index] = mask
    return array


@pytest.mark.parametrize(
    ("actions", "given", "expected"),
    [
        (ONE, [0, 1, 1, 0], "0110"),
        (ONE, [[0, 1], [1, 0]], "0110"),
        (ONE, (np.int8([0, 1, 1, 0]),), "0110"),
        (MULTI, np.array([1, 0, 1, 0, 1.0]), "10101"),
        (MULTI, (A, B), "10101"),
        (MULTI, [[True, False, True], [False, True]], "10101"),
        (EVEN, np.array([[1, 1], [0, 1]]), "1101"),
        (EVEN, (np.int8([1, 1]), B), "1101"),
        (GRID, ((A, B), (B, A)), "1010101101"),
        (GRID, [A, B, B, A], "1010101101"),
        (DICT, {"fire": B, "move": A}, "10101"),
        (DICT, {"fire": B, "move": None}, "11101"),
        (DICT, (A, B), "10101"),
        (MIXED, (None, (A, B)), "10101"),
        (MIXED, (A, B), "10101"),
        (NESTED, {"aim": None, "legs": ((A, B), {"jump": 1 - B})}, "1010110"),
        (NESTED, {"legs": (None, {"jump": B})}, "1111101"),
    ],
)
def test_each_form_gives_the_choices_end_to_end(actions, given, expected):
    expected = [letter == "1" for letter in expected]
    assert actions.flat_mask(given).tolist() == expected
    if not (actions is EVEN and isinstance(given, np.ndarray)):
        for batch in ([given] * 2, (given,) * 2, gathered([given] * 2)):
            assert actions.flat_mask(batch, 2).tolist() == [expected] * 2


def test_a_batch_as_long_as_the_choices_is_not_transposed():
    first, second, expected = np.int8([[1, 0], [1, 1]]), np.int8([[0, 1], [1, 0]]), [[1, 0, 0, 1], [1, 1, 1, 0]]
    by_observation = list(zip(first, second, strict=True))
    for given in ((first, second), [first, second], by_observation, np.stack([first, second], 1), expected):
        assert EVEN.flat_mask(given, 2).tolist() == expected


def test_a_dict_of_batches_is_read_by_key():
    given = {"fire": np.stack([B, 1 - B]), "_fire": np.ones(2, bool), "move": gathered([A, 1 - A])}
    assert DICT.flat_mask(given, 2).tolist() == [[1, 0, 1, 0, 1], [0, 1, 0, 1, 0]]


def test_gymnasium_draws_what_the_flat_mask_allows():
    space = spaces.Dict([("move", spaces.Discrete(3)), ("fire", spaces.Discrete(2))], seed=0)
    given = {"fire": B, "move": A}
    drawn = np.array([[action["move"], action["fire"]] for action in (space.sample(given) for _ in range(20))])
    assert DICT.allowed(drawn, np.tile(DICT.flat_mask(given), (20, 1))).all()


@pytest.mark.parametrize(
    ("actions", "given", "batch", "cause"),
    [
        (MULTI, (B, A), None, r"has shape \(3,\) for these actions, and got \(2,\)"),
        (MULTI, (A, B, B), None, "has 3 members where the actions have 2 choices"),
        (MULTI, {"move": A}, None, "is a dict where the actions are no Dict"),
        (DICT, {"move": A}, None, "lacks the key 'fire'"),
        (ONE, np.ones(4), 2, r"has shape \(2, 4\) for these actions, and got \(4,\)"),
        (ONE, np.ones((4, 2)), 2, r"got \(4, 2\)"),
        (ONE, list("abcd"), None, "where numbers or booleans belong"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(actions, given, batch, cause):
    with pytest.raises(ValueError, match=cause):
        actions.flat_mask(given, batch)
