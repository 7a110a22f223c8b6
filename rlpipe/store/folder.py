"""A run's folder: its config, metrics, workers and summary."""

import contextlib
import functools
import itertools
import json
import os
import platform
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, get_args

import yaml

from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.job import Job
from rlpipe.spec.metrics import SCORE_PREFIX, SCORES, Row
from rlpipe.spec.variables import hidden
from rlpipe.store import remote
from rlpipe.store.buckets import drop_partial_files, write_atomically
from rlpipe.store.files import write_json
from rlpipe.store.history import lines_backwards

Status = Literal["finished", "interrupted", "failed"]
History = Literal["metrics", "evaluations"]

FORMAT_VERSION = 1
_LONGEST_ROW_BYTES = 1 << 20
_PACKAGES = ("rlpipe", "torch", "ray", "numpy", "gymnasium", "ale-py", "hydra-core", "wandb")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.error_file = self.path / "error.txt"
        self._config = self.path / "config.yaml"
        self._summary = self.path / "summary.json"
        self._stop_request = self.path / ".stop"

    def check_unused(self, url: str | None = None) -> None:
        if url and remote.exists(f"{url}/{self._config.name}"):
            raise _in_use(url)
        if any((self.path / name).exists() for name in (self._config.name, "metrics.jsonl", "checkpoints")):
            raise _in_use(self.path)

    def open(self, config: Experiment) -> None:
        """Write the config, and delete the previous attempt's stop request, summary, error file and partial files."""
        text = yaml.safe_dump(config.plain(), sort_keys=False, allow_unicode=True)
        write_atomically(self._config, text.encode())
        for path in (self._stop_request, self._summary, self.error_file):
            path.unlink(missing_ok=True)
        for folder in (self.path, self.path / "checkpoints"):
            drop_partial_files(folder)

    def last_row(self, name: History) -> dict[str, Any] | None:
        return next(iter(self.last_rows(name, 1)), None)

    def last_rows(self, name: History, most: int) -> list[dict[str, Any]]:
        """Return up to `most` of the last rows, newest first."""
        with contextlib.suppress(FileNotFoundError), (self.path / f"{name}.jsonl").open("rb") as file:
            return list(itertools.islice(_whole_rows(lines_backwards(file)), most))
        return []

    def first_rows(self, name: History, most: int) -> list[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), (self.path / f"{name}.jsonl").open("rb") as file:
            lines = iter(functools.partial(file.readline, _LONGEST_ROW_BYTES), b"")
            return list(_whole_rows(itertools.islice(lines, most)))
        return []

    def cut_half_lines(self) -> None:
        """Remove an incomplete last line that a killed process has left, since it would corrupt the next row too."""
        for name in get_args(History):
            with contextlib.suppress(FileNotFoundError), (self.path / f"{name}.jsonl").open("r+b") as file:
                if not (last := next(lines_backwards(file), b"\n")).endswith(b"\n"):
                    file.truncate(file.seek(0, os.SEEK_END) - len(last))

    def append(self, name: History, *rows: Mapping[str, Any]) -> None:
        """Append the rows. If the write fails, restore the file, so that none of them is written."""
        path = self.path / f"{name}.jsonl"
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(row, allow_nan=False) + "\n" for row in rows)
        except OSError:
            os.truncate(path, size)
            raise

    def write_workers(self, roster: list[dict[str, int | str]]) -> None:
        write_json(self.path / "workers.json", roster)

    def request_stop(self) -> None:
        """Ask the trial to save and stop.

        The request is a file, because a file reaches the trial in any process, and a signal handler can create it
        safely.
        """
        self._stop_request.touch()

    @property
    def stop_requested(self) -> bool:
        return self._stop_request.exists()

    def finish(self, job: Job, status: Status, reason: str, metrics: Row) -> None:
        """Write summary.json and empty the list of workers. `metrics` is the run's last row, which holds its score."""
        score = {name.removeprefix(SCORE_PREFIX): metrics[name] for name in SCORES if metrics.get(name) is not None}
        summary = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "reason": hidden(reason, job.secrets),
            "score": score or None,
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


def _whole_rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        with contextlib.suppress(ValueError):
            if line.endswith(b"\n") and isinstance(row := json.loads(line), dict):
                yield row


def _in_use(place: object) -> ConfigError:
    return ConfigError(
        f"run_dir {place} already holds a run.\nChoose another run_dir, or continue it with rlpipe resume."
    )


def new_run_dir(job: Job) -> str:
    """Create the default run folder. If its name is taken by a run of the same second, append a number."""
    stem = Path(job.config.work_dir, time.strftime("outputs/%Y-%m-%d/%H-%M-%S") + f"-{job.label}")
    path, number = stem, 1
    while True:
        try:
            path.mkdir(parents=True)
        except OSError as error:
            if not path.exists():
                raise unwritable(path, error) from error
            path = stem.with_name(f"{stem.name}-{(number := number + 1)}")
        else:
            return str(path)


def unwritable(path: Path, error: OSError) -> ConfigError:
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
