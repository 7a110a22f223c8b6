"""Records videos of a run's best policy during training. A child process does it, so the trial needs no torch."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

from rlpipe.spec.errors import ConfigError, is_disk_full
from rlpipe.spec.targets import is_local
from rlpipe.store.folder import RunFolder

# These three are in seconds of training. A video takes several seconds on one core, mostly to import torch.
_SHORTEST_RUN_S = 10.0
_FIRST_S = 120.0  # the first video; the next is due whenever the training time has doubled
_LONGEST_GAP_S = 1800.0
# These three are in wall-clock seconds. A recording that reaches its limit is cut short and kept.
_LIMIT_S = 180.0
_LIMIT_AT_END_S = 6.0
_WRAP_UP_S = 1.0

_FEWEST_STEPS, _MOST_STEPS = 30, 1000
_NICENESS = 10
_CANNOT_RENDER = 3  # an exit status
# The child writes into this folder, so that its video can be found without listing the earlier ones.
_UNFINISHED = ".recording"


def saved_videos(run_dir: Path) -> dict[int, Path]:
    """Return the run's videos, keyed and sorted by the env steps of the policy that each shows."""
    return dict(sorted((int(path.stem), path) for path in run_dir.glob("videos/*.webm") if path.stem.isdecimal()))


class Recorder:
    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._child: subprocess.Popen[bytes] | None = None
        self._started_at = 0.0
        self._time_s = 0.0
        self._due_s = _FIRST_S
        self._filmed: int | None = None  # the modification time of the checkpoint that was last recorded
        self._renders = True

    def poll(self, time_s: float) -> Path | None:
        """Start a recording if one is due. If a recording has just ended, return the path of its video."""
        self._time_s = time_s
        if self._child and (self._child.poll() is not None or time.monotonic() > self._started_at + _LIMIT_S):
            return self._collect(0)
        if not self._child and time_s >= self._due_s and self._is_stale():
            self._due_s = time_s + min(time_s, _LONGEST_GAP_S)
            self._begin()
        return None

    def finish(self) -> Path | None:
        """Return the last video, if any. Only a run with the status "finished" records a final one and waits for it."""
        if (RunFolder(self._run_dir).summary() or {}).get("status") != "finished":
            return self._collect(0)
        earlier = None
        if self._time_s >= _SHORTEST_RUN_S and self._is_stale():
            earlier = self._collect(0)
            self._begin()
        return self._collect(_LIMIT_AT_END_S) or earlier

    def _best_saved_at(self) -> int | None:
        best = self._run_dir / "checkpoints" / "best.safetensors"
        return best.stat().st_mtime_ns if best.exists() else None

    def _is_stale(self) -> bool:
        return self._renders and self._best_saved_at() != self._filmed

    def _begin(self) -> None:
        self._filmed, self._started_at = self._best_saved_at(), time.monotonic()
        shutil.rmtree(self._run_dir / _UNFINISHED, ignore_errors=True)  # a killed run may have left it
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        with contextlib.suppress(OSError):  # if memory is too short to start the child, skip this video
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self._run_dir)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | settings,
            )
            os.setpriority(os.PRIO_PROCESS, self._child.pid, max(_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))

    def _collect(self, patience_s: float) -> Path | None:
        child, self._child = self._child, None
        if child is None:
            return None
        assert child.stdin is not None
        with child:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(patience_s)
            with contextlib.suppress(subprocess.TimeoutExpired, BrokenPipeError):
                os.write(child.stdin.fileno(), b"\n")
                child.wait(_WRAP_UP_S)
            child.kill()
        self._renders = child.returncode != _CANNOT_RENDER
        video = None
        with contextlib.suppress(OSError):  # on a full disk, only this video is lost
            for made in self._run_dir.glob(f"{_UNFINISHED}/[0-9]*.webm"):
                (self._run_dir / "videos").mkdir(exist_ok=True)
                video = made.replace(self._run_dir / "videos" / made.name)
        shutil.rmtree(self._run_dir / _UNFINISHED, ignore_errors=True)
        return video


def _film(run_dir: Path) -> int:
    """Record one video in the child process, and return the exit status.

    A byte on stdin asks the child to finish soon. If stdin closes, the trial is gone, and the child exits at once.
    """
    wrap_up = threading.Event()

    def listen() -> None:
        while os.read(0, 1):
            wrap_up.set()
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    from rlpipe.runtime.loggers.video import record
    from rlpipe.store.checkpoints import load_checkpoint

    saved = load_checkpoint(run_dir, "best")
    if is_local(saved.config["evaluation"].get("opponent") or ""):  # this process cannot import that function
        saved.config["evaluation"]["opponent"] = None
    path = run_dir / _UNFINISHED / f"{saved.snapshot.counters.steps}.webm"
    try:
        record(saved, path, seed=0, enough=lambda steps: steps >= (_FEWEST_STEPS if wrap_up.is_set() else _MOST_STEPS))
    except ConfigError as error:
        return 1 if is_disk_full(error.__cause__) else _CANNOT_RENDER
    return 0


if __name__ == "__main__":
    os._exit(_film(Path(sys.argv[1])))  # skip the normal exit, where torch takes almost a second to unload
