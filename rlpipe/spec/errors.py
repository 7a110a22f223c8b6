"""rlpipe's errors, ConfigError before a run and RunError during it, and helpers that write their messages."""

import difflib
import errno
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

from rlpipe.spec.console import say

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}{os.sep}"
_GYMNASIUMS_MAKERS = ("gymnasium/envs/registration.py", "gymnasium/vector/sync_vector_env.py")


class ConfigError(Exception):
    """A wrong setting or argument, found before any training. The command exits 2."""


class RunError(Exception):
    """A run that started and failed. The command exits 1."""


class DivergedError(RunError):
    """The learner's numbers stopped being finite, so its state must not be saved."""


class WorkerLost(RunError):
    """A process died or froze, or an environment crashed. Replacing the worker may solve the problem."""


class SaveError(RunError):
    """A checkpoint could not be written. The earlier checkpoints are intact."""


def warn(message: str) -> None:
    say(f"warning: {message}\n", sys.stderr)


def print_error(message: str) -> None:
    say("error: " + message.replace("\n", "\n       ") + "\n", sys.stderr)


def suggest(word: str, choices: Iterable[str], otherwise: str | None = None) -> str:
    """A sentence that suggests the most similar choice. If none is similar, `otherwise` or a list of the choices."""
    by_lower = {choice.lower(): choice for choice in sorted(choices)}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    if nearest:
        return f"Did you mean {by_lower[nearest[0]]}?"
    names = list(by_lower.values())
    return otherwise or f"Choose from {', '.join(names[:12])}{', ...' if len(names) > 12 else '.'}"


def describe(error: BaseException) -> str:
    """An exception's type and message, and the innermost line outside the standard library that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({place_in(frames)})" if frames else ""
    if isinstance(error, SystemExit):
        return f"SystemExit, by calling sys.exit({'' if error.code is None else repr(error.code)}){place}"
    return f"{type(error).__name__}: {error}{place}"


def place_in(frames: Sequence[traceback.FrameSummary]) -> str:
    """The file and line of the innermost frame outside the standard library, as in `maze.py:12`."""
    frame = next((frame for frame in reversed(frames) if not _is_standard(frame.filename)), frames[-1])
    return f"{Path(frame.filename).name}:{frame.lineno}"


def users_traceback(error: BaseException) -> str:
    """The part of the traceback that lies in the user's code, along with the error's causes.

    It begins where rlpipe called that code, and is empty if no such code was running.
    """
    summary = traceback.TracebackException.from_exception(error)
    while summary.stack and _only_passes_on(summary.stack[0].filename):
        del summary.stack[0]
    return "".join(summary.format()).rstrip() if summary.stack or isinstance(error, SyntaxError) else ""


def _only_passes_on(path: str) -> bool:
    return path.startswith(_PACKAGE) or _is_standard(path) or path.endswith(_GYMNASIUMS_MAKERS)


def _is_standard(path: str) -> bool:
    return path.startswith(("<frozen ", _STANDARD_LIBRARY)) and "-packages" not in path


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
