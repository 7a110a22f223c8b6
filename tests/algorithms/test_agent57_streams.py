"""Agent57 where only some of a runner's streams have a turn, and on fragments with padding."""

import numpy as np
import pytest
import torch
from builders import R2D2_SETTINGS, network_config

from rlpipe.algorithms.base import Decision, make_algorithm
from rlpipe.algorithms.modules import get_weights, make_module
from rlpipe.networks.novelty import NUM_CELLS, EpisodicNovelty
from rlpipe.spec.spaces import DiscreteActions, EnvSpec, ObsPart

FAMILY = {"num_policies": 3, "curiosity": 0.8, "curious_gamma": 0.9, "bonus_scale": 0.5, "bandit_window": 10}
SETTINGS = R2D2_SETTINGS | FAMILY | {"_target_": "rlpipe.algorithms.agent57.Agent57", "bandit_epsilon": 0.0}
PART = ObsPart(name="obs", kind="vector", source_shape=(2,), dtype="float32")


def agent57():
    spec = EnvSpec(parts=(PART,), actions=DiscreteActions(sizes=(3,), starts=(0,)))
    return make_algorithm(SETTINGS | {"epsilon_base": 1e-9}, spec, network_config())


def turn(algorithm, streams, first, reward, cell, arm):
    """Policy j's greedy action is j, and the bandit picks `arm`."""
    count = len(streams)
    extras = {"first": np.array(first, bool), "reward": np.float32(reward), "cell": np.array(cell)}
    extras |= {"chances": np.eye(3)[[arm] * count], "values": np.zeros((count, 2, 3, 3))}
    extras |= {"family_greedy": np.tile(np.arange(3), (count, 1)), "family_q": np.tile(np.eye(3), (count, 1, 1))}
    decision = Decision(np.zeros(count, int), np.zeros(count), torch.zeros(count, 0), extras, np.array(streams))
    action, notes = algorithm.explore(decision, np.ones(count), np.random.default_rng(0))
    assert action.tolist() == notes["policy"].tolist()
    return [notes[name].tolist() for name in ("policy", "return", "episodic")]


def test_policy_return_and_visits_follow_the_stream_and_not_the_row():
    algorithm = agent57()
    assert turn(algorithm, [1], [1], [0], [7], arm=2) == [[2], [0], [1]]
    assert turn(algorithm, [5, 1], [1, 0], [0, 3], [7, 7], arm=1) == [[1, 2], [0, 3], [1, 0]]
    assert turn(algorithm, [5], [0], [10], [6], arm=0) == [[1], [10], [1]]
    assert turn(algorithm, [1, 5], [0, 0], [4, 20], [6, 6], arm=0) == [[2, 1], [7, 30], [1, 0]]
    assert turn(algorithm, [5, 1], [1, 0], [0, 1], [6, 6], arm=0) == [[0, 2], [0, 8], [1, 0]]


def test_each_cell_has_a_bit_of_its_own():
    novelty, cells = EpisodicNovelty(1), [*range(17), NUM_CELLS - 1]
    visits = [novelty.visit(np.array([cell]), np.array([False])).item() for cell in cells * 2]
    assert visits == [True] * len(cells) + [False] * len(cells)
    assert sum(array.nbytes for array in vars(novelty).values()) == NUM_CELLS // 8


@pytest.mark.parametrize("steps", [0, 3])
def test_padding_changes_no_count_bandit_or_log(steps):
    real = {"first": [True, False, False], "final": [False, False, True], "reward": [1.0, 1, 0], "cell": [4, 5, 5]}
    real |= {"policy": [1, 1, 1], "return": [0.0, 1, 2], "episodic": [1.0, 1, 0]}
    padding = {"first": True, "final": True, "reward": 0.0, "cell": 9, "policy": 2, "return": 50.0, "episodic": 1.0}
    real["terminated"], padding["terminated"] = [False, True, False], True
    algorithm = agent57()
    module = make_module(algorithm)
    rows = {name: np.array([padding[name], *column[:steps], padding[name]])[:, None] for name, column in real.items()}
    rows["action"] = np.zeros((steps + 2, 1), int)
    rows |= {f"obs/{part.name}": part.blank(steps + 2)[:, None] for part in algorithm.spec.parts}
    logged = algorithm.take_in(module, rows)
    assert module.lifelong.visits[[4, 5, 9]].tolist() == ([1, 2, 0] if steps else [0, 0, 0])
    assert module.end_rate.item() == 0
    assert module.bandit.arms[-2:].tolist() == [-1, 1 if steps else -1]
    assert logged["policy/1/episode_return_mean"].tolist() == ([2] if steps else [])
    assert logged["policy/2/share"].tolist() == ([False] if steps else [])
    assert (len(logged["bonus"]), logged["cells"].item()) == ((2, 2) if steps else (0, 0))
    assert all(np.isfinite(array).all() for array in get_weights(module).values())


@pytest.mark.parametrize(("policy", "rate"), [(0, 0), (1, 0), (2, 1 / 5_000)])
def test_only_the_most_curious_policy_tells_whether_ends_are_frequent(policy, rate):
    algorithm = agent57()
    rows = {name: np.zeros((3, 1), column.dtype) for name, column in algorithm.extra_columns().items()}
    rows |= {"policy": np.full((3, 1), policy), "action": np.zeros((3, 1), int), "reward": np.zeros((3, 1))}
    rows |= dict(zip(("first", "terminated", "final"), np.eye(3, dtype=bool)[..., None], strict=True))
    algorithm.take_in(module := make_module(algorithm), rows | {"obs/obs": PART.blank(3)[:, None]})
    assert module.end_rate.item() == pytest.approx(rate)
