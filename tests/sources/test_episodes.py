"""Reading a dataset's episodes all at once, and holding some of them out."""

import json
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import rlpipe
from rlpipe.interop.minari_files import fill_storage, new_storage
from rlpipe.sources import minari_arrays
from rlpipe.sources.dataset import Logs
from rlpipe.sources.episodes import Episodes, Split
from rlpipe.sources.spaces import describe_spaces

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
SPACES = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(3)
LOGS, SPEC = Logs("--data", "plant"), describe_spaces(*SPACES)


def numbered(lengths):
    """An observation is its episode and its step. Rewards count the steps of all episodes, and odd ones terminate."""
    obs = np.float32([[episode, step] for episode, length in enumerate(lengths) for step in range(length + 1)])
    steps, is_odd = np.arange(sum(lengths)), np.arange(len(lengths)) % 2 == 1
    return Episodes({"obs": obs}, steps % 3, steps.astype(np.float32), np.array(lengths), is_odd)


def write(episodes):
    Path("plant").mkdir()
    storage = new_storage(Path("plant/data"), "plant", *SPACES, {})
    fill_storage(storage, episodes.obs["obs"], episodes.action, episodes.reward, episodes.lengths, episodes.terminated)


def as_minari_reads_it():
    dataset = minari.MinariDataset("plant/data")
    return [(e.observations.tolist(), e.actions.tolist(), e.rewards.tolist(), e.terminations[-1]) for e in dataset]


def as_lists(episodes):
    return [(e.obs["obs"].tolist(), e.action.tolist(), e.reward.tolist(), e.terminated) for e in episodes]


def test_an_imported_dataset_is_read_without_visiting_its_episodes(monkeypatch):
    write(numbered(np.random.default_rng(0).integers(1, 6, 70).tolist()))
    monkeypatch.delattr(minari_arrays, "_joined")
    assert as_lists(LOGS.read(SPEC)) == as_minari_reads_it()


def test_what_was_changed_or_added_after_the_import_is_read():
    write(numbered([2] * 70))
    with h5py.File("plant/data/main_data.hdf5", "a") as file:
        del file["episode_1/rewards"]
        file["episode_1/rewards"] = np.float32([-7, -8])
    assert LOGS.read(SPEC).reward[:5].tolist() == [0, 1, -7, -8, 4]
    more = {"actions": np.array([2]), "rewards": [5.0], "terminations": [True], "truncations": [False]}
    added = EpisodeBuffer(observations=np.ones((2, 2), np.float32), **more)
    minari.MinariDataset(Path("plant/data").absolute()).update_dataset_from_buffer([added])
    assert as_lists(LOGS.read(SPEC)) == as_minari_reads_it() and len(LOGS.read(SPEC)) == 71


@pytest.mark.parametrize(("row", "episode"), [(2, 0), (3, 1), (7, 2)])
def test_a_fault_names_its_episode(row, episode):
    episodes = numbered([2, 3, 1])
    episodes.obs["obs"][[row, 6], 1] = np.nan  # the second is a terminal observation, and does no harm
    write(episodes)
    with pytest.raises(rlpipe.ConfigError, match=f"^--data=plant has .* NaN or infinite in episode {episode}"):
        LOGS.read(SPEC)


def test_a_dataset_beyond_the_memory_is_refused_with_its_size_before_it_is_read():
    write(numbered([2]))
    path = Path("plant/data/metadata.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"total_steps": 10**12}))
    with pytest.raises(rlpipe.ConfigError, match=r"has 1,000,000,000,000 steps, which need 48,000\.0 GB"):
        LOGS.read(SPEC)


def test_pieces_share_an_observation_and_only_the_last_has_the_true_end():
    pieces = as_lists(numbered([1, 3]).cut(2))
    assert pieces[1:] == [([[1, 0], [1, 1], [1, 2]], [1, 2], [1, 2], False), ([[1, 2], [1, 3]], [0], [3], True)]


@pytest.mark.parametrize(("lengths", "sizes"), [([3] * 100, (90, 5, 5)), ([3] * 20, (16, 2, 2)), ([400], (36, 2, 2))])
def test_each_step_is_in_exactly_one_part_of_a_split(lengths, sizes):
    split = Split.of(numbered(lengths), 0.1)
    parts = [split.episodes.select(part) for part in (split.training, split.choosing, split.scoring)]
    assert tuple(map(len, parts)) == sizes
    assert sorted(np.concatenate([part.reward for part in parts])) == list(range(sum(lengths)))


def test_appended_episodes_do_not_move_trained_ones_into_the_held_out_part():
    before, after = (Split.of(numbered([3] * count), 0.1) for count in (200, 210))
    assert len(np.intersect1d(before.training, [*after.choosing, *after.scoring])) <= 2  # of 21
