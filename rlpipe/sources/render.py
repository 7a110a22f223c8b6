"""One copy of an environment, with pictures of it."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rlpipe.sources.faults import as_first_raised, with_traceback
from rlpipe.sources.gym import single_maker
from rlpipe.sources.info import Tidy
from rlpipe.sources.restarts import Restarting
from rlpipe.sources.spaces import describe_spaces
from rlpipe.sources.wrappers import frame_stack_of
from rlpipe.spec.config import AtariProtocol, EnvConfig
from rlpipe.spec.errors import ConfigError, describe
from rlpipe.spec.spaces import MASK

_ATARI_FPS = 60
DEFAULT_FPS = 15


@contextlib.contextmanager
def starting_to_film(name: str, close: Callable[[], None]) -> Iterator[None]:
    """An error in the block closes the environment, and leaves as a ConfigError."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame would look for a screen and a sound card
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        close()
        if isinstance(error, ConfigError):
            raise
        cause = as_first_raised(error)
        message = (
            f"the environment {name} cannot render: {describe(cause).splitlines()[0]}\n"
            'A video needs render_mode="rgb_array" to work; MuJoCo with no screen needs MUJOCO_GL=egl or osmesa.'
        )
        raise ConfigError(with_traceback(message, cause)) from cause


def as_picture(rendered: Any) -> np.ndarray:  # [H, W, 3] uint8
    frame = np.asarray(rendered)
    if frame.ndim != 3 or frame.shape[-1] not in (3, 4):
        raise ValueError("render() gave no RGB picture")
    if frame.dtype.kind == "f" and frame.max() <= 1:  # MinAtar's
        frame = frame * 255
    return frame[..., :3].astype(np.uint8)


class FilmedEnv:
    """One episode in the environment's own types. Making it raises ConfigError if it cannot render."""

    def __init__(self, config: EnvConfig, seed: int) -> None:
        self._envs: list[VectorEnv] = []  # the one that is played comes first, the one that is seen last
        self._atari = config.kind == "atari"
        with starting_to_film(config.name, self.close):
            self.fps = self._open(config)
            self._take([env.reset(seed=seed) for env in self._envs])
            self.picture()

    @property
    def observation(self) -> Any:
        return next(iterate(self._envs[0].observation_space, self._batches[0]))

    def step(self, action: Any) -> tuple[float, bool]:
        """The reward, and whether the episode is over."""
        space = self._envs[0].single_action_space
        steps = [env.step(concatenate(space, [action], create_empty_array(space))) for env in self._envs]
        self._take(steps)
        _, reward, terminated, truncated, _ = steps[0]
        return float(reward[0]), bool(terminated[0] or truncated[0])

    def picture(self) -> np.ndarray:  # [H, W, 3] uint8
        frames: Any = self._batches[-1][0] if self._atari else self._envs[0].render()
        return as_picture(frames[-1])

    def close(self) -> None:
        for env in self._envs:
            try:
                with contextlib.suppress(Exception):  # a renderer that failed to start may fail to stop
                    env.close()
            finally:
                env.closed = True  # or garbage collection would try again, with no limit on its time

    def _take(self, outcomes: list[Any]) -> None:
        self._batches, info = [outcome[0] for outcome in outcomes], outcomes[0][-1]
        self.action_mask = info[MASK][0] if MASK in info else None

    def _open(self, config: EnvConfig) -> float:
        if not self._atari:
            copy = Tidy(Restarting(lambda: single_maker(config)(render_mode="rgb_array"), 0), config)
            self._envs.append(SyncVectorEnv([lambda: copy]))
            unmasked = config.model_copy(update={"action_mask": None})
            spec = describe_spaces(copy.observation_space, copy.action_space, unmasked, frame_stack_of(copy))
            copy.expect_mask(sum(spec.actions.choices))
            return self._envs[0].metadata.get("render_fps") or DEFAULT_FPS
        from rlpipe.sources.atari import make_atari

        assert config.protocol is not None
        self._envs += [make_atari(config, 1), _atari_screen(config.game or "", config.protocol)]
        return _ATARI_FPS / config.protocol.frame_skip


def _atari_screen(game: str, protocol: AtariProtocol) -> VectorEnv:
    """ALE's vector environment cannot render. Given the same seed and actions, this twin observes the whole screen."""
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(
        game,
        1,
        num_threads=1,
        grayscale=False,
        img_height=210,
        img_width=160,
        stack_num=1,
        reward_clipping=False,
        repeat_action_probability=protocol.sticky_actions,
        noop_max=protocol.noop_max,
        full_action_space=protocol.full_action_space,
        use_fire_reset=protocol.fire_on_reset,
        max_num_frames_per_episode=protocol.max_frames,
        frameskip=protocol.frame_skip,
    )
