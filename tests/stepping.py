"""Steps a source of one agent by hand."""

from rlpipe.spec.lineup import SOLE


def reset(source, seed=0):
    """The first turns of all copies."""
    return source.reset(seed).turns[0]


def step(source, action):  # [B] or [B, D]
    return source.step({SOLE: action}).turns[0]


def spec_of(source):
    return source.specs[SOLE]
