"""A run's folder: its config, metrics, workers and summary."""

import json
import platform
import subprocess
import time
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import yaml

from rlpipe.core.config import Experiment
from rlpipe.core.errors import ConfigError
from rlpipe.core.job import Job
from rlpipe.core.metrics import Row
from rlpipe.runs.files import write_json

Status = Literal["finished", "interrupted", "failed"]

FORMAT_VERSION = 1
_PACKAGES = ("rlpipe", "torch", "ray", "numpy", "gymnasium", "ale-py", "hydra-core", "wandb")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.error_file = self.path / "error.txt"
        self._config = self.path / "config.yaml"
        self._summary = self.path / "summary.json"
        self._stop_request = self.path / ".stop"

    def check_unused(self) -> None:
        if any((self.path / name).exists() for name in (self._config.name, "metrics.jsonl", "checkpoints")):
            raise self._in_use()

    def claim(self, config: Experiment) -> None:
        """Create the folder. Of two runs that name it at once, one is refused."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self._config.open("x", encoding="utf-8") as file:
                yaml.safe_dump(config.model_dump(mode="json"), file, sort_keys=False, allow_unicode=True)
        except OSError as error:
            if self._config.exists() and isinstance(error, FileExistsError):
                raise self._in_use() from None
            raise _unwritable(self.path, error) from error
        self._stop_request.unlink(missing_ok=True)

    def append(self, name: Literal["metrics", "evaluations"], row: Mapping[str, Any]) -> None:
        with (self.path / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")

    def write_workers(self, roster: list[dict[str, int | str]]) -> None:
        write_json(self.path / "workers.json", roster)

    def request_stop(self) -> None:
        """Ask the trial to save and end. A file reaches it in any process, and is safe in a signal handler."""
        self._stop_request.touch()

    @property
    def stop_requested(self) -> bool:
        return self._stop_request.exists()

    def finish(self, job: Job, status: Status, reason: str, metrics: Row) -> None:
        summary = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "reason": reason,
            "num_parameters": job.num_parameters,
            "metrics": metrics,
            "versions": {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES},
            "git": _git_state(job.config.work_dir),
        }
        self.write_workers([])
        write_json(self._summary, summary)
        self._stop_request.unlink(missing_ok=True)

    def summary(self) -> dict[str, Any] | None:
        return json.loads(self._summary.read_bytes()) if self._summary.exists() else None

    def _in_use(self) -> ConfigError:
        return ConfigError(
            f"run_dir {self.path} already holds a run.\n"
            "Choose another run_dir; init_from=RUN_DIR starts from its policy."
        )


def new_run_dir(job: Job) -> str:
    """Create the default folder. Runs that start in the same second get numbers."""
    stem = Path(job.config.work_dir, time.strftime("outputs/%Y-%m-%d/%H-%M-%S") + f"-{job.label}")
    path, number = stem, 1
    while True:
        try:
            path.mkdir(parents=True)
        except OSError as error:
            if not path.exists():
                raise _unwritable(path, error) from error
            path = stem.with_name(f"{stem.name}-{(number := number + 1)}")
        else:
            return str(path)


def _unwritable(path: Path, error: OSError) -> ConfigError:
    return ConfigError(f"cannot write to run_dir {path}: {error.strerror}.\nChoose another run_dir.")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _git_state(folder: str) -> dict[str, Any]:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", folder, *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.decode(errors="replace")

    try:
        return {"commit": git("rev-parse", "HEAD").strip(), "dirty": bool(git("status", "--porcelain", "-uno"))}
    except (OSError, subprocess.SubprocessError):
        return {"commit": None, "dirty": None}
