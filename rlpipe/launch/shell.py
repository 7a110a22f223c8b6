"""Runs external tools. Each command is a `Step`, so a dry run can print exactly what a launch would do."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlpipe.spec.errors import ConfigError, RunError

_QUERY_TIMEOUT_S = 120
_STEP_TIMEOUT_S = 3600
_RETRY_AFTER_S = 10


@dataclass(frozen=True)
class Step:
    words: Sequence[str]
    action: Callable[[], object] | None = None  # if given, it is called in place of running `words`, to the same effect
    unless: Sequence[str] | None = None  # the step is skipped if this command succeeds
    only_if: Sequence[str] | None = None  # the step is skipped if this command prints nothing
    tries: int = 1


def say(text: str, end: str = "\n") -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not keep a cluster from being taken down
        print(text, end=end, flush=True)


def need(tool: str, cure: str) -> None:
    if shutil.which(tool) is None:
        raise ConfigError(f"{tool} is not installed, or not on the PATH.\n{cure}")


class Shell:
    def __init__(self, log: Path, env: Mapping[str, str]) -> None:
        self.log, self.env = log, env

    def take(self, step: Step) -> None:
        if step.unless and self.succeeds(step.unless):
            return
        if step.only_if and not self.ask(step.only_if).strip():
            return
        say(f"+ {shlex.join(step.words)}")
        for tries_left in reversed(range(step.tries)):
            try:
                step.action() if step.action else self.run(step.words)
                return
            except RunError:
                if not tries_left:
                    raise
                time.sleep(_RETRY_AFTER_S)

    def run(self, words: Sequence[str]) -> None:
        """Run a long command, and append its output to the log."""
        start = self.log.stat().st_size if self.log.exists() else 0
        process = self.start(words)
        try:
            status = process.wait(_STEP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise RunError(f"{_name(words)} did not end in an hour.\nIts output is in {self.log}") from None
        finally:
            end(process)
        if status:
            output = self.log.read_bytes()[start:].decode(errors="replace")
            raise RunError(f"{_name(words)} failed: {_last_line(output)}\nIts output is in {self.log}")

    def start(self, words: Sequence[str]) -> "subprocess.Popen[bytes]":
        # Start it in its own session, so that Ctrl-C reaches only this process and we can still tell the job to save.
        try:
            self.log.parent.mkdir(parents=True, exist_ok=True)  # so `down` works even if the folder was deleted
            with self.log.open("ab") as log:
                return subprocess.Popen(
                    words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.env, start_new_session=True
                )
        except OSError as error:
            raise RunError(f"{_name(words)} failed: {error}") from error

    def ask(self, words: Sequence[str], stdin: str = "") -> str:
        """Run a quick command, and return what it printed. Pass any secret through `stdin`."""
        try:
            done = subprocess.run(
                words,
                input=stdin,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=self.env,
                timeout=_QUERY_TIMEOUT_S,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RunError(f"{_name(words)} failed: {error}") from error
        if done.returncode:
            raise RunError(f"{_name(words)} failed: {_last_line(done.stderr or done.stdout)}")
        return done.stdout

    def succeeds(self, words: Sequence[str]) -> bool:
        with contextlib.suppress(RunError):
            self.ask(words)
            return True
        return False

    def require(self, words: Sequence[str], cure: str) -> str:
        """Like `ask`, for a check before anything is created.

        A failure raises ConfigError, with `cure` as its advice.
        """
        try:
            return self.ask(words)
        except RunError as error:
            raise ConfigError(f"{error}\n{cure}") from error


def end(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _name(words: Sequence[str]) -> str:
    return " ".join([Path(words[0]).name, *[word for word in words[1:] if re.fullmatch("[a-z][a-z-]+", word)][:2]])


def _last_line(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()]
    return (errors or lines or ["no output"])[-1][:300]
