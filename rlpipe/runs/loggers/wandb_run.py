"""A run folder's one wandb run: its config, history, videos and best policy."""

import hashlib
import json
import os
import secrets
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlpipe.compat.wandb_names import last_step, release_id
from rlpipe.core import metrics
from rlpipe.core.config import Experiment
from rlpipe.runs.files import write_json
from rlpipe.runs.history import read_rows, settings_of
from rlpipe.runs.loggers.recorder import Recorder, saved_videos
from rlpipe.runs.loggers.wandb_login import find_login

VIDEO = "evaluation/video"
BY_EPSILON = "return_by_epsilon"

_CONNECT_S = 10
_UPLOAD_S = 20
_LONGEST_GROUP = 128  # wandb refuses more


class WandbRun:
    """On a resume it first logs the rows of metrics.jsonl that wandb lacks.

    Offline that is all of them: wandb cannot append to its file, and a kill loses what it had buffered.
    """

    def __init__(self, config: Experiment, earlier_bytes: int, note: Callable[[str], None]) -> None:
        self._folder, self._note = Path(config.run_dir), note
        self._run = _start(config, note)
        self._run.define_metric(metrics.SAMPLED)
        self._run.define_metric("*", step_metric=metrics.SAMPLED)
        if not self._run.offline:
            note(f"wandb: {self._run.url}")
        known = self._run.summary if self._run.resumed else {}
        self._step = last_step(self._run)
        self._last: dict[str, float] = {}  # of each metric, since a rung has a return only when an episode ends
        videos = saved_videos(self._folder)
        known_steps, known_time = known.get(metrics.SAMPLED, -1), known.get(metrics.TIMESTAMP, -1)
        for row in read_rows(self._folder / "metrics.jsonl", size=earlier_bytes):
            if row.get(metrics.TIMESTAMP, 0) > known_time:
                self._log_row(row)
                due = [videos.pop(steps) for steps in list(videos) if known_steps < steps <= row[metrics.SAMPLED]]
                self._log_video(due[-1] if due else None)
        self._recorder = Recorder(self._folder) if config.logger.videos else None

    def log(self, values: dict[str, float]) -> None:
        self._log_row(values)
        if self._recorder:
            self._log_video(self._recorder.poll(values.get(metrics.TIME, 0)))

    def close(self, failed: bool) -> None:
        home, offline = Path(self._run.dir).parent, self._run.offline
        try:
            if self._recorder:
                self._log_video(self._recorder.finish())
            self._log_policy(home)
            self._log_ladder()
        except Exception as error:  # online, an artifact needs the server at once
            self._note(f"warning: wandb may lack the best policy, which is in checkpoints/: {_brief(error)}")
        uploaded = self._finish(failed) and not offline
        if not uploaded:
            state, flag = (
                ("offline", "") if offline else ("the server did not take all of the run", "--include-online ")
            )
            self._note(f"wandb: {state}; upload it with: wandb sync {flag}{shlex.quote(str(home))}")
        if offline or uploaded:
            for earlier in home.parent.glob(f"offline-run-*-{self._run.id}*"):
                if earlier.name != home.name:  # syncing it later would put the shorter curve back
                    shutil.rmtree(earlier, ignore_errors=True)

    def _log_row(self, values: dict[str, float]) -> None:
        # With a step of our own, the row stays open for media until the next one.
        self._step, self._last = self._step + 1, self._last | values
        self._run.log(values, step=self._step)

    def _log_video(self, path: Path | None) -> None:
        import wandb

        if path:
            video = wandb.Video(str(path), caption=f"the policy at {int(path.stem):,} env steps", format="webm")
            self._run.log({VIDEO: video}, step=self._step)

    def _log_ladder(self) -> None:
        import wandb

        ladder = [name for name in self._last if name.startswith(metrics.LADDER_PREFIX)]
        rungs = [name.removesuffix("epsilon") for name in ladder if name.endswith("epsilon")]
        points = [[self._last[f"{rung}epsilon"], self._last.get(f"{rung}episode_return_mean")] for rung in rungs]
        if points := sorted(point for point in points if point[1] is not None):
            table = wandb.Table(columns=["epsilon", "return"], data=points)
            chart = wandb.plot.line(table, "epsilon", "return", title="Return against epsilon")
            self._run.log({BY_EPSILON: chart}, step=self._step)

    def _log_policy(self, home: Path) -> None:
        import wandb

        name = "checkpoints/best.safetensors"  # so that `load_policy` opens the downloaded artifact
        if (self._folder / name).exists():
            # A copy that no resume changes, kept with the run instead of in the user's home.
            copy = shutil.copyfile(self._folder / name, home / "best.safetensors")
            about = {"evaluation_return": self._last.get(metrics.EVAL_BEST)}
            artifact = wandb.Artifact(f"policy-{self._run.id}", "model", metadata=about)
            artifact.add_file(str(copy), name, skip_cache=True, policy="immutable")
            self._run.log_artifact(artifact, aliases=["best"])

    def _finish(self, failed: bool) -> bool:
        try:
            self._run.finish(exit_code=int(failed))
        except TimeoutError:
            return False
        return True


def _start(config: Experiment, note: Callable[[str], None]) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or wandb reports to its makers, even offline
    import wandb

    values = config.model_dump(mode="json")
    settings = settings_of(values)
    identity = _identity(Path(config.run_dir), settings)
    for section in ("algorithm", "env"):
        values[section] = {"name": settings[section]} | values[section]

    def init(mode: Any) -> Any:
        online = mode == "online"
        return wandb.init(
            id=identity["id"],
            resume="allow" if online else None,
            project=config.logger.project,
            entity=config.logger.entity,
            tags=config.logger.tags,
            name=config.logger.name or Path(config.run_dir).name,
            group=_shorten(config.logger.group or identity["group"]),
            job_type="train",
            dir=config.run_dir,
            config=values,
            allow_val_change=True,  # a resume may change settings
            mode=mode,
            reinit="create_new",  # the caller may have a run of their own open
            settings=wandb.Settings(
                silent=True,
                console="off",
                root_dir=config.run_dir,
                init_timeout=_CONNECT_S if online else 60,
                finish_timeout=_UPLOAD_S if online else 0,
                finish_timeout_raises=True,
            ),
        )

    mode: str = config.logger.mode
    if mode == "auto":
        mode = os.environ.get("WANDB_MODE") or "online"
    try:
        return init("offline" if mode == "online" and not find_login() else mode)
    except Exception as error:
        if mode != "online":
            raise
        note(f"warning: wandb could not go online, and logs offline: {_brief(error)}")
    release_id(identity["id"])
    return init("offline")


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _identity(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """The run's id and default group, which stay the same across resumes."""
    path = folder / "wandb.json"
    if not path.exists():
        group = f"{settings['algorithm']}-{settings['env']}-{_digest(json.dumps(settings, sort_keys=True))}"
        write_json(path, {"id": secrets.token_hex(6), "group": group})
    return json.loads(path.read_bytes())


def _shorten(group: str) -> str:
    return group if len(group) <= _LONGEST_GROUP else f"{group[: _LONGEST_GROUP - 7]}-{_digest(group)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]
