import numpy as np
import pytest
from builders import make_fragment, pixel_spec, replay_config

from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.sequences import SequenceView
from rlpipe.spec.actions import BoxActions
from rlpipe.spec.fragment import NO_ITEM

VIEW = SequenceView(length=2, burn_in=1, n_step=1)


def test_frame_stacks_in_a_sequence_start_blank_and_stay_in_their_episode():
    spec = pixel_spec(stack=4)
    replay = ReplayBuffer(spec, replay_config(), VIEW, seed=0)
    replay.add(make_fragment(spec, ".TF.....F", [1, 2, 3, 11, 12, 13, 14, 15, 16]))
    batch = VIEW.gather(replay.storage, np.array([3, 7]), None)
    assert batch.obs["obs"][:, :, 0, 0].transpose(0, 1).tolist() == [
        [[0, 0, 0, 0], [0, 0, 0, 11], [0, 0, 11, 12], [0, 11, 12, 13]],
        [[11, 12, 13, 14], [12, 13, 14, 15], [13, 14, 15, 16], [14, 15, 16, 0]],
    ]
    assert batch.prev_action.T.tolist() == [[-1, -1, 11, 12], [13, 14, 15, 16]]
    assert batch.final.T.tolist() == [[False, False, False], [False, True, True]]


@pytest.mark.parametrize("size", [1, 2, 4])  # the last two equal the batch's size and its length
def test_box_actions_keep_their_own_axis_and_are_zero_before_an_episode(size):
    actions = BoxActions(low=(-1,) * size, high=(1,) * size, shape=(size,), dtype="float32")
    spec, scale = pixel_spec().model_copy(update={"actions": actions}), np.arange(1, size + 1, dtype=np.float32)
    fragment = make_fragment(spec, ".TF.....F", [1, 2, 3, 11, 12, 13, 14, 15, 16])
    fragment.action = fragment.action[..., None] * scale
    replay = ReplayBuffer(spec, replay_config(), VIEW, seed=0)
    replay.add(fragment)
    batch = VIEW.gather(replay.storage, np.array([3, 7]), None)
    np.testing.assert_equal(
        batch.prev_action.numpy(), np.array([[0, 13], [0, 14], [11, 15], [12, 16]])[..., None] * scale
    )
    np.testing.assert_equal(batch.action[:, 0].numpy(), np.outer([11, 12, 13], scale))


def test_a_sequence_leaves_the_replay_with_the_row_before_its_burn_in():
    spec = pixel_spec()
    replay = ReplayBuffer(spec, replay_config(capacity=8), VIEW, seed=0)
    replay.add(make_fragment(spec, "......", range(6), priority=[NO_ITEM] * 2 + [1] * 4))
    assert set(replay.sample(64).keys) == {0, 1, 2, 3}
    replay.add(make_fragment(spec, "...", range(6, 9), priority=[1] * 3, offset=6, first=False))
    assert set(replay.sample(64).keys) == {3, 4, 5, 6}


def test_no_burn_in_reaches_across_a_runners_restart():
    spec = pixel_spec()
    replay = ReplayBuffer(spec, replay_config(), VIEW, seed=0)
    for frames in ([1, 2, 3], [11, 12, 13]):
        replay.add(make_fragment(spec, "...", frames, priority=[NO_ITEM, NO_ITEM, 1]))
    frames = replay.sample(2).batch.obs["obs"].flatten(1).T
    assert frames.tolist() == [[0, 1, 2, 3], [0, 11, 12, 13]]
