"""Logs a run's config, history, videos and best policy to wandb. Each run folder has exactly one wandb run."""

import contextlib
import shlex
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from rlpipe.compat.wandb_names import last_step
from rlpipe.runtime.loggers.evaluations import is_evaluation, without_repeat
from rlpipe.runtime.loggers.recorder import Recorder, saved_videos
from rlpipe.runtime.loggers.wandb_files import WandbFiles, copy_for_sharing
from rlpipe.runtime.loggers.wandb_start import brief, start, start_offline
from rlpipe.spec import metrics
from rlpipe.spec.config import Experiment
from rlpipe.store.history import Values, rows_since

VIDEO = "evaluation/video"
BY_EPSILON = "return_by_epsilon"

# The most rows and videos that a resume logs to catch wandb up. wandb takes about a second for a thousand rows, and its
# charts draw no more points than this anyway.
_MOST_ROWS, _MOST_VIDEOS = 2000, 5


class WandbRun:
    """A logger that writes to wandb. On resume, it first logs the rows of metrics.jsonl that wandb lacks.

    Offline, each attempt writes its own folder, which `wandb sync` appends to the run.
    """

    def __init__(
        self, config: Experiment, earlier_bytes: int, note: Callable[[str], None], closing: threading.Event
    ) -> None:
        self._config, self._folder, self._note = config, Path(config.run_dir), note
        self._files = WandbFiles(config)
        self._files.mend()
        logged_until = self._files.logged_until()
        self._run = start(config, self._files, note, closing)
        if not self._run.offline:
            note(f"wandb: {self._run.url}")
            logged_until = self._run.summary.get(metrics.TIMESTAMP, -1) if self._run.resumed else -1
        # Keep each metric's last value, since a rung of the epsilon ladder has a return only when an episode ends.
        self._last: Values = {}
        self._catch_up(logged_until, earlier_bytes)
        self._recorder = Recorder(self._folder) if config.logger.videos else None

    def log(self, values: Values) -> None:
        self._log_row(values)
        if self._recorder:
            self._log_video(self._recorder.poll(values.get(metrics.TIME, 0)))

    def close(self, failed: bool) -> None:
        home, offline = Path(self._run.dir).parent, self._run.offline
        if self._recorder:
            self._log_video(self._recorder.finish())
        finished = self._finish(failed)
        until = self._last.get(metrics.TIMESTAMP, -1)
        if offline:
            self._files.mend()
            # After a write has failed, wandb never writes to that file again. So log the missing rows to a new one.
            if (written_until := self._files.logged_until()) < until:
                self._run = start_offline(self._config, self._files)
                self._catch_up(written_until, (self._folder / "metrics.jsonl").stat().st_size)
                self._finish(failed)
            if folders := self._files.offline_folders():
                self._note(f"wandb: offline; upload it with: wandb sync {shlex.join(map(str, folders))}")
            until = self._files.logged_until()
        elif finished:
            # Delete the offline folders, since syncing one now would repeat its rows. Keep them if the catch-up skipped
            # rows, because they then hold more than the server does.
            for folder in [] if self._was_thinned else self._files.offline_folders():
                shutil.rmtree(folder, ignore_errors=True)
        else:
            command = f"wandb sync --include-online {shlex.quote(str(home))}"
            self._note(f"wandb: the server did not take all of the run; upload it with: {command}")
        with contextlib.suppress(OSError):
            self._files.remember(until)

    def _catch_up(self, timestamp: float, size: int) -> None:
        clock = metrics.UPDATES if self._config.is_offline else metrics.SAMPLED
        self._run.define_metric(clock)
        self._run.define_metric("*", step_metric=clock)
        self._step, self._defined = last_step(self._run), set[str]()
        self._before, rows = rows_since(self._folder / "metrics.jsonl", timestamp, size, _MOST_ROWS)
        self._last |= self._before
        self._was_thinned = len(rows) > _MOST_ROWS // 2  # true whenever the catch-up may have skipped rows
        known_steps = self._before.get(clock, -1)
        saved = saved_videos(self._folder) if rows else {}
        videos = dict([(steps, path) for steps, path in saved.items() if steps > known_steps][-_MOST_VIDEOS:])
        for row in rows:
            self._log_row(row)
            due = [videos.pop(steps) for steps in list(videos) if steps <= row[clock]]
            self._log_video(due[-1] if due else None)

    def _log_row(self, values: Values) -> None:
        news = without_repeat(values, self._before)
        for name in sorted(set(filter(is_evaluation, news)) - self._defined):
            # Define each metric by its full name, because wandb picks arbitrarily between two patterns that match.
            self._run.define_metric(name, step_metric=None if name == metrics.EVAL_STEPS else metrics.EVAL_STEPS)
            self._defined.add(name)
        self._step, self._before, self._last = self._step + 1, values, self._last | values
        self._run.log(news, step=self._step)  # an explicit step keeps the row open for media until the next row

    def _log_video(self, path: Path | None) -> None:
        import wandb

        if path:
            with contextlib.suppress(OSError):  # wandb copies it, and the disk may be full
                unit = self._config.clock.replace("_", " ")
                video = wandb.Video(str(path), caption=f"the policy at {int(path.stem):,} {unit}", format="webm")
                self._run.log({VIDEO: video}, step=max(0, self._step))

    def _log_ladder(self) -> None:
        import wandb

        ladder = [name for name in self._last if name.startswith(metrics.LADDER_PREFIX)]
        rungs = [name.removesuffix("epsilon") for name in ladder if name.endswith("epsilon")]
        points = [[self._last[f"{rung}epsilon"], self._last.get(f"{rung}episode_return_mean")] for rung in rungs]
        if points := sorted(point for point in points if point[1] is not None):
            table = wandb.Table(columns=["epsilon", "return"], data=points)
            chart = wandb.plot.line(table, "epsilon", "return", title="Return against epsilon")
            self._run.log({BY_EPSILON: chart}, step=max(0, self._step))

    def _log_policy(self) -> None:
        import wandb

        name = "checkpoints/best.safetensors"  # so that `load_policy` opens the downloaded artifact
        if (self._folder / name).exists():
            # Log a copy, so that a resume cannot change it. It is kept with the run instead of in the user's home.
            copy = Path(self._run.dir).parent / "best.safetensors"
            copy_for_sharing(self._folder / name, copy)
            about = {"evaluation_return": self._last.get(metrics.EVAL_BEST)}
            artifact = wandb.Artifact(f"policy-{self._run.id}", "model", metadata=about)
            artifact.add_file(str(copy), name, skip_cache=True, policy="immutable")
            self._run.log_artifact(artifact, aliases=["best"])

    def _finish(self, failed: bool) -> bool:
        try:
            self._log_policy()
            self._log_ladder()
        except Exception as error:  # online, an artifact needs the server at once
            self._note(f"warning: wandb may lack the best policy, which is in checkpoints/: {brief(error)}")
        try:
            self._run.finish(exit_code=int(failed))
        except TimeoutError:
            return False
        return True
