"""A saved and restored replay gives the same items, with the same priorities, however it is dealt out."""

from pathlib import Path

import numpy as np
import pytest
from builders import atari_env, gym_env, make_job, stacked_env

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.config.compose import compose
from rlpipe.replay import archive
from rlpipe.replay.archive import Archive
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.spec.trees import tensors_of
from rlpipe.store.buckets import Store

R2D2 = compose(["algorithm=r2d2", "algorithm.sequence_length=4", "algorithm.core_size=3"])[0]["algorithm"]
KINDS = {
    "transitions": {"env": gym_env("CartPole-v1")},
    "sequences": {"env": gym_env("CartPole-v1"), "algorithm": R2D2},
    "stacks": {"env": stacked_env((84, 84), size=4), "network": {"conv_filters": [[1, 8, 8]]}},
    "atari": {"env": atari_env("pong"), "network": {"conv_filters": [[1, 8, 8]]}},
}


class Played:
    def __init__(self, kind="transitions", shards=1):
        self.job = make_job(**KINDS[kind], cluster={"num_envs_per_env_runner": 2, "num_env_runners": 2 * shards})
        self.view = algorithm_of(self.job).view()
        self.runners = [EnvRunner(self.job, index) for index in range(2 * shards)]
        self.buffers = [self.empty() for _ in range(shards)]
        self.archives = [Archive(buffer, Store(".")) for buffer in self.buffers]

    def empty(self, capacity=150, **changes):
        config = self.job.config.replay.model_copy(update={"capacity": capacity} | changes)
        return ReplayBuffer(self.job.spec, config, self.view, 0)

    def play_and_save(self, fragments):
        for runner in self.runners * fragments:
            buffer = self.buffers[runner.index % len(self.buffers)]
            buffer.add(runner.sample())
            if buffer.has_items:
                buffer.update_priorities(buffer.sample(2).keys, np.array([runner.index, 7.0]))
        return [each.save() for each in self.archives]

    def loaded(self, records, size, **changes):
        buffers = [self.empty(**changes) for _ in range(size)]
        for rank, buffer in enumerate(buffers):
            Archive(buffer, Store(".")).load(records, rank, size)
        return buffers

    def items(self, buffers):
        """Each item's whole content, with its mass."""
        found = []
        for buffer in buffers:
            for slot in np.flatnonzero(buffer.tree.leaves):
                states = buffer.states[slot][None] if buffer.states else None
                tensors = tensors_of(self.view.gather(buffer.storage, np.array([slot]), states))
                content = b"".join(tensor.numpy().tobytes() for tensor in tensors)
                found.append((hash(content), np.float32(buffer.tree.leaves[slot])))
        return sorted(found)


# Each copy of Pong takes a third of a second to load, so random frames stand in for it where there are many runners.
DEALS = [(kind, *sizes) for kind in KINDS if kind != "atari" for sizes in [(1, 1), (2, 2), (1, 3), (3, 2)]]


@pytest.mark.parametrize(("kind", "before", "after"), [*DEALS, ("atari", 1, 3)])
def test_every_item_comes_back_once_after_the_ring_has_wrapped(kind, before, after, monkeypatch):
    monkeypatch.setattr(archive, "_CHUNK_BYTES", 200_000 if kind in ("stacks", "atari") else 1000)
    played = Played(kind, before)
    for fragments in (2, 1, 7, 2):
        records = played.play_and_save(fragments)
    restored = played.loaded(records, after, capacity=150 if before == after else 450)
    assert played.items(restored) == played.items(played.buffers) != []
    assert sum(b.storage.env_steps for b in restored) == sum(b.storage.env_steps for b in played.buffers)
    assert all(buffer.has_items for buffer in restored)


@pytest.mark.parametrize("kind", KINDS)
def test_a_smaller_replay_keeps_whole_items_alone(kind):
    played = Played(kind)
    restored = played.loaded(played.play_and_save(6), 1, capacity=90)
    assert set() < set(played.items(restored)) < set(played.items(played.buffers))


@pytest.mark.parametrize("size", [1, 2])
def test_a_restored_replay_goes_on_and_is_saved_again(size):
    played = Played("sequences")
    records = played.play_and_save(6)
    played.buffers = [played.empty() for _ in range(size)]
    played.archives = [Archive(buffer, Store(".")) for buffer in played.buffers]
    for rank, each in enumerate(played.archives):
        each.load(records, rank, size)
    assert played.items(played.loaded(played.play_and_save(3), size)) == played.items(played.buffers)


def test_a_save_writes_the_new_rows_alone_and_forgets_chunks_that_have_left():
    played = Played()
    (first,) = played.play_and_save(2)
    written = {name: Path(name).stat().st_mtime_ns for name in first["files"]}
    (second,) = played.play_and_save(1)
    assert [(chunk["start"], chunk["end"]) for chunk in second["chunks"]] == [(0, 64), (64, 96)]
    assert written == {name: Path(name).stat().st_mtime_ns for name in written}
    assert [chunk["start"] for chunk in played.play_and_save(4)[0]["chunks"]] == [64, 96]


def test_another_alpha_applies_to_the_saved_priorities():
    played = Played()
    (restored,) = played.loaded(played.play_and_save(2), 1, alpha=1.0)
    np.testing.assert_allclose(restored.tree.leaves, played.buffers[0].tree.leaves ** 2, rtol=1e-6)
