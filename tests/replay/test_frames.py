import numpy as np
import torch
from builders import atari_env, every_item, make_job
from hypothesis import given, settings
from hypothesis import strategies as st

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.frames import Frames


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.lists(st.integers(0, 9), unique=True), st.sampled_from([1, 2, 256]))))
def test_frames_read_back_like_an_array_and_free_what_is_overwritten(writes):
    frames, oracle, rng = Frames(10, (7, 9)), np.zeros((10, 7, 9), np.uint8), np.random.default_rng(0)
    fresh, everything = Frames(10, (7, 9)), np.arange(10)
    for slots, colours in writes:
        frames[np.array(slots, int)] = oracle[slots] = rng.integers(colours, size=(len(slots), 7, 9), dtype=np.uint8)
        np.testing.assert_array_equal(frames[everything], oracle)
    frames[everything] = fresh[everything] = oracle
    assert frames.nbytes == fresh.nbytes


def test_a_compressed_replay_of_pong_gives_the_same_batches_in_a_tenth_of_the_memory():
    job = make_job(env=atari_env("pong", max_frames=200), cluster={"rollout_fragment_length": 40})
    configs = [job.config.replay.model_copy(update={"capacity": 100, "compress_frames": on}) for on in (False, True)]
    plain, packed = (ReplayBuffer(job.spec, config, algorithm_of(job).view(), 0) for config in configs)
    runner = EnvRunner(job, 0)
    for _ in range(4):
        fragment = runner.sample()
        plain.add(fragment)
        packed.add(fragment)
    torch.testing.assert_close(vars(every_item(packed).batch), vars(every_item(plain).batch))
    assert packed.nbytes < plain.nbytes / 10
