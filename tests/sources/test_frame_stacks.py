"""Images under Gymnasium's FrameStackObservation: convolved, and stored a frame at a time."""

import gymnasium
import numpy as np
import pytest
from builders import PPO, AnySpaces, every_item, make_job, stacked_env
from gymnasium import spaces, wrappers
from running import train

import rlpipe
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.learning.feeds import make_feed
from rlpipe.sources.spaces import describe_spaces
from rlpipe.sources.wrappers import FrameStack, frame_stack_of
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.group import Group
from rlpipe.store.checkpoints import load_checkpoint


@pytest.mark.parametrize(
    ("frame", "size", "padding", "dtype", "shape"),
    [
        ((20, 20, 3), 4, "reset", np.uint8, (20, 20, 12)),
        ((2, 9, 8), 3, "zero", np.float32, (9, 8, 6)),
        ((8, 9), 8, "reset", np.uint8, (8, 9, 8)),
    ],
)
def test_the_replay_rebuilds_the_very_stacks_that_the_wrapper_gave(frame, size, padding, dtype, shape):
    env, cluster = stacked_env(frame, size, padding, dtype), {"rollout_fragment_length": 15}
    whole = EnvRunner(make_job(env=env, algorithm=PPO, cluster=cluster), 0).sample()
    job = make_job(env=stacked_env(frame, size, padding, dtype), algorithm={"n_step": 1}, cluster=cluster)
    feed, fragment = make_feed(algorithm_of(job), job.config, Group(), 0), EnvRunner(job, 0).sample()
    fragment.priority[fragment.priority >= 0] = 1
    feed.add(fragment, 0)
    batch, seen, steps = every_item(feed.buffer).batch, whole.obs["obs"][:, 0], np.flatnonzero(~whole.final)
    assert seen.shape[1:] == shape and fragment.obs["obs"].size * size == seen.size
    np.testing.assert_array_equal(batch.obs["obs"], seen[steps])
    np.testing.assert_array_equal(batch.next_obs["obs"], seen[steps + 1])


def test_each_colours_frames_lie_side_by_side_oldest_first():
    job = make_job(env=stacked_env((1, 1, 2), size=2))
    part = job.spec.parts[0].model_copy(update={"channels_first": False})
    encoded = part.encode([[[[1, 2]]], [[[3, 4]]]])
    assert (encoded.ravel().tolist(), part.newest(encoded).ravel().tolist()) == ([1, 3, 2, 4], [3, 4])


def test_a_stack_that_something_may_have_changed_is_stored_whole():
    def stack(low=0, **options):
        return wrappers.FrameStackObservation(AnySpaces(spaces.Box(low, 9, (8, 8, 3), np.uint8)), 2, **options)

    class Own(wrappers.TimeLimit):
        def reset(self, **options):
            obs, info = super().reset(**options)
            return 9 - obs, info

    assert frame_stack_of(wrappers.ClipReward(stack(), -1, 1)) == FrameStack(2, repeats_first=True)
    changed = [wrappers.TransformObservation(stack(), np.flip, None), gymnasium.Wrapper(Own(stack(), 5))]
    padded = [stack(low=1, padding_type="zero"), stack(padding_type=np.ones((8, 8, 3), np.uint8))]
    assert [frame_stack_of(env) for env in (*changed, *padded)] == [None] * 4


def test_with_the_setting_off_a_stack_is_a_flat_vector():
    stack, config = spaces.Box(0, 255, (4, 8, 8, 3), np.uint8), EnvConfig(kind="gym", id="any", image_stacks=False)
    assert describe_spaces(stack, spaces.Discrete(2), config).parts[0].shape == (768,)


@pytest.mark.parametrize("algorithm", ["apex_dqn", pytest.param("r2d2", marks=pytest.mark.slow), "ppo"])
def test_colour_frames_are_learnt_with_a_small_network(algorithm):
    wrapper = "env.wrappers=[{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:4}]"
    quick = ["algorithm.gamma=0", *["algorithm.sequence_length=4"] * (algorithm == "r2d2"), "stop.env_steps=2000"]
    result = train("env=gym", "env._target_=small.Colour", wrapper, f"algorithm={algorithm}", *quick)
    assert result.metrics["evaluation/episode_return_mean"] == 10
    assert sum(array.size for array in load_checkpoint(result.run_dir).snapshot.weights.values()) < 100_000
    frames = np.zeros((4, 40, 40, 3), np.uint8)
    frames[:3, 10:30, 10:30, 0] = frames[3, 10:30, 10:30, 1] = 255
    assert rlpipe.load_policy(result.run_dir, "latest").act(frames) == 1
