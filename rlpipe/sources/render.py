"""Pictures of an environment."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlpipe.sources.arrays import as_numpy
from rlpipe.sources.faults import as_first_raised, with_traceback
from rlpipe.spec.errors import ConfigError, describe

DEFAULT_FPS = 15


@contextlib.contextmanager
def starting_to_film(name: str, close: Callable[[], None]) -> Iterator[None]:
    """Set up rendering without a screen. An error in the block calls `close`, and is raised as a ConfigError."""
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
    frame = as_numpy(rendered)
    if frame.ndim == 2 or frame.shape[2:] == (1,):
        frame = np.dstack([frame] * 3)
    if frame.ndim != 3 or frame.shape[-1] not in (3, 4):
        raise ValueError("render() gave no RGB picture")
    if frame.dtype.kind == "f" and frame.max() <= 1:  # MinAtar renders floats from 0 to 1
        frame = frame * 255
    return frame[..., :3].astype(np.uint8)
