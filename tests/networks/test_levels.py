"""The levels that Agent57 counts in: noise and clocks must vanish, and every true state must stay apart."""

import numpy as np
import pytest
import torch

from rlpipe.networks.levels import Levels
from rlpipe.networks.novelty import Cells, StepRuns
from rlpipe.spec.actions import DiscreteActions
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.spaces import EnvSpec, ObsPart

STEPS = 802
RNG = np.random.default_rng


def fitted(x, levels=None, action=None):
    x, levels = np.float32(x), levels or Levels(x.shape[1])
    action = RNG(9).integers(2, size=len(x)) if action is None else action
    levels.fit(np.stack([x[:-2], x[1:-1], x[2:]]), np.eye(2, dtype="float32")[action[:-2]])
    return levels


def switches(entries, values=(0, 1, 2, 5), hold=4):
    return RNG(0).choice(values, (STEPS // hold + 1, entries)).repeat(hold, 0)[:STEPS]


def pairs(true, found):
    """How many true states, found states, and combinations of the two there are."""
    return [len(np.unique(x, axis=0)) for x in (true, found, np.hstack([true, found]))]


NOISES = {
    "gaussian": lambda x: x + RNG(1).normal(0, 0.1, x.shape),
    "faint": lambda x: x + RNG(1).normal(0, 1e-4, x.shape),
    "uniform": lambda x: x + RNG(1).uniform(-0.15, 0.15, x.shape),
    "clipped": lambda x: (x + RNG(1).normal(0, 0.05, x.shape)).clip(0, 5),
    "bytes": lambda x: (20 + 45 * x + RNG(1).normal(0, 3, x.shape)).round(),
}


@pytest.mark.parametrize("noise", NOISES)
def test_noisy_switches_beside_pure_noise_and_a_clock_give_the_true_states(noise):
    true = switches(3)
    x = np.hstack([NOISES[noise](true), RNG(2).normal(7, 1000, (STEPS, 2)), np.arange(STEPS)[:, None] % 100 / 7])
    levels, exact = fitted(x)(torch.tensor(x, dtype=torch.float32))
    assert len(set(pairs(true, levels.numpy()))) == 1 and not exact.any()


def test_clean_smooth_and_steered_entries_keep_their_exact_values():
    action = RNG(3).integers(2, size=STEPS)
    steered = np.concatenate([[0], np.cumsum(action[:-1] - 0.5)]) + RNG(4).normal(0, 0.05, STEPS)
    x = np.column_stack([switches(1, range(6), hold=1), np.sin(np.arange(STEPS) / 9), steered])
    levels, exact = fitted(x, action=action)(x := torch.tensor(x, dtype=torch.float32))
    assert not levels.any() and torch.equal(exact, x)


def test_a_place_is_no_clock_if_a_rare_action_moves_it_back_and_a_former_clock_counts_exactly():
    def walked(action):
        return np.concatenate([[0], np.cumsum(2 * action[:-1] - 1)])[:, None]

    seldom_back, never_back, anyhow = (
        1 * (np.arange(STEPS) % 50 > 0),
        np.ones(STEPS, int),
        RNG(0).integers(2, size=STEPS),
    )
    assert fitted(walked(seldom_back), action=seldom_back).tolerance.item() == 0
    assert (levels := fitted(walked(never_back), action=never_back)).tolerance.item() > 1e9
    assert fitted(walked(anyhow), levels, anyhow).tolerance.item() == 0


def test_a_value_that_was_never_seen_is_new_at_once_and_keeps_its_number_once_it_is_learnt():
    levels, probes = fitted(RNG(0).normal(0, 0.1, (STEPS, 1))), torch.tensor([[0.2], [0.9], [1.1], [3.0]])
    assert levels(probes)[0].flatten().tolist() == [1, 2, 2, 2]
    fitted(NOISES["gaussian"](switches(1, (0, 1))), levels)
    assert levels(probes)[0].flatten().tolist() == [1, 2, 2, 3]
    assert levels.centres[:2, 0].tolist() == pytest.approx([0, 1], abs=0.02)


def test_jumps_at_nearly_every_step_do_not_widen_the_tolerance():
    levels = fitted(NOISES["gaussian"](switches(1, (0, 1))))
    fitted(NOISES["gaussian"](np.arange(STEPS)[:, None] % 2), levels)
    assert levels.count.item() == 2 and levels.tolerance.item() < 0.7


@pytest.mark.parametrize(("entries", "kept"), [(4, 1), (16, 0.5), (400, 0.1)])
def test_a_network_gets_the_noise_of_at_most_four_entries_and_all_of_a_jump(entries, kept):
    levels = fitted(RNG(0).normal(0, 0.1, (STEPS, entries)))
    x = levels.centres[0] + torch.tensor([[0.2], [1.0]])
    assert (x - levels.excess(x) - levels.centres[0])[:, 0].tolist() == pytest.approx([0.2 * kept, 1], abs=1e-5)


def test_noisy_stacks_of_pixels_get_one_cell_for_each_place_of_a_sprite():
    part = ObsPart(name="obs", kind="image", source_shape=(2, 12, 12), dtype="uint8", channels_first=True, stack=2)
    spec = EnvSpec(parts=(part,), actions=DiscreteActions(sizes=(2,), starts=(0,)))
    network = {"encoder": "auto", "hidden": None, "head_hidden": [], "layer_norm": False, "precision": "float32"}
    network |= {"halve_images": False, "subtract_background": False, "conv_filters": None, "normalize": False}
    cells, place = Cells(spec, NetworkConfig(**network)), switches(1, range(12))
    frames = np.full((STEPS, 12, 12), 30.0)
    frames[np.arange(STEPS), place[:, 0], 5] = 200
    frames = (frames + RNG(1).normal(0, 5, frames.shape)).round().astype("uint8")
    cells.fit(*StepRuns(spec).add({"obs": frames[:, None]}, np.zeros((STEPS, 1), int), np.zeros((STEPS, 1), bool)))
    found = cells({"obs": torch.from_numpy(part.whole(frames))}).numpy()
    assert pairs(place, found[:, None]) == [12, 12, 12]


def test_a_run_of_steps_never_crosses_an_episodes_end():
    part = ObsPart(name="obs", kind="vector", source_shape=(1,), dtype="float32")
    step = np.arange(2000, dtype="float32").reshape(-1, 1) % 5
    gathering = StepRuns(EnvSpec(parts=(part,), actions=DiscreteActions(sizes=(2,), starts=(0,))))
    runs, _ = gathering.add({"obs": step[..., None]}, np.zeros((2000, 1), int), step == 4)
    assert np.unique(runs["obs"][..., 0].T, axis=0).tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 4]]
