"""Records one episode of a saved policy as a file that browsers play."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from rlpipe.runtime.loggers.films import Episode, filming
from rlpipe.sources.watchdog import watching
from rlpipe.spec.config import EvaluationConfig
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, RunError, describe
from rlpipe.spec.job import Stream, derive_seed, in_work_dir
from rlpipe.spec.section import parse
from rlpipe.store.checkpoints import Checkpoint
from rlpipe.store.trust import allow_imports_for

_CODECS = {".webm": "VP80", ".mp4": "vp09"}  # OpenCV's wheel has no H.264
_MOST_GIF_FRAMES = 2000  # Pillow holds them all in memory
_SMALLEST_SIDE = 320


def check_video_path(path: Path) -> None:
    if path.suffix.lower() not in (*_CODECS, ".gif") or path.is_dir():
        raise ConfigError(f"cannot write a video to {path}.\nName a file that ends in .webm, .mp4 or .gif.")


def record(saved: Checkpoint, path: Path, seed: int, enough: Callable[[int], bool] = lambda steps: False) -> Episode:
    """Record the policy as it plays in an evaluation.

    Recording stops when the episode ends or reaches `evaluation.max_episode_steps`, or when `enough(steps)` is true.
    """
    allow_imports_for(saved.config)
    settings = parse(EvaluationConfig, saved.config["evaluation"], "evaluation")
    config, named, path = settings.env_like(parse(EnvConfig, saved.config["env"], "env")), path, path.absolute()
    partial = path.with_name(f".{path.stem}.partial{path.suffix.lower()}")  # the suffix picks the format
    with (
        in_work_dir(saved.config["work_dir"]),
        watching(saved.config["cluster"]["timeout_s"]),
        filming(saved, config, derive_seed(seed, Stream.SCORING, 1)) as film,
    ):

        def frames() -> Iterator[np.ndarray]:
            try:
                for picture in film.pictures:
                    yield _enlarged(picture)
                    if enough(film.episode.steps):
                        return
            except Exception as error:
                raise RunError(f"recording {config.name} failed with {describe(error)}") from error

        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()  # OpenCV does not say why it cannot write
            (_write_gif if partial.suffix == ".gif" else _write_video)(partial, frames(), film.fps)
            partial.replace(path)
        except OSError as error:
            raise ConfigError(f"cannot write {named}: {error.strerror or error}.\nChoose another file.") from error
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
    return film.episode


def _enlarged(frame: np.ndarray) -> np.ndarray:  # [H, W, 3]
    """Scale a small frame up by a whole factor, since a browser would blur it. Pad to even sides for the codecs."""
    if (scale := -(-_SMALLEST_SIDE // max(frame.shape[:2]))) > 1:
        frame = frame.repeat(scale, 0).repeat(scale, 1)
    return np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")


def _write_gif(path: Path, frames: Iterator[np.ndarray], fps: float) -> None:
    from PIL import Image

    images = map(Image.fromarray, itertools.islice(frames, _MOST_GIF_FRAMES))
    next(images).save(path, save_all=True, append_images=images, duration=max(20, 1000 / fps), loop=0)


def _write_video(path: Path, frames: Iterator[np.ndarray], fps: float) -> None:
    os.environ.setdefault("OPENCV_FFMPEG_WRITER_OPTIONS", "deadline;realtime|cpu-used;8")
    import cv2

    first = next(frames)
    size = first.shape[1], first.shape[0]
    with _no_stderr():  # OpenCV complains about the codec's tag, although it writes a valid file
        writer = cv2.VideoWriter(str(path.absolute()), cv2.VideoWriter.fourcc(*_CODECS[path.suffix]), fps, size)
    if not writer.isOpened():
        raise OSError(f"this OpenCV cannot encode {path.suffix}; .gif needs no codec")
    try:
        for frame in itertools.chain([first], frames):
            writer.write(cv2.cvtColor(cv2.resize(frame, size), cv2.COLOR_RGB2BGR))
    finally:
        writer.release()


@contextlib.contextmanager
def _no_stderr() -> Iterator[None]:
    kept, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(null)
