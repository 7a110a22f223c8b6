import json
from collections import defaultdict

import numpy as np
import pytest

from rlpipe.spec.plain import from_plain, to_plain


def saved_and_loaded(value):
    arrays = {}
    return from_plain(json.loads(json.dumps(to_plain(value, arrays))), arrays)


def test_arrays_whose_keys_spell_the_same_path_stay_apart():
    value = {1: np.zeros(1), "1": np.ones(1), "a/b": np.full(1, 2), "a": {"b": np.full(1, 3)}}
    np.testing.assert_equal(saved_and_loaded(value), value)


def test_a_defaultdict_keeps_its_default_or_is_refused():
    counts = saved_and_loaded(defaultdict(int, seen=2))
    assert (counts["seen"], counts["new"]) == (2, 0)
    with pytest.raises(TypeError, match="counts is a defaultdict whose function cannot be saved"):
        to_plain({"counts": defaultdict(lambda: 1)})
