"""The two ways a run goes wrong, and helpers for their messages."""

import difflib
import errno
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from rlpipe.core.streams import say


class ConfigError(Exception):
    """A wrong setting or argument, found before any training. The command exits 2."""


class RunError(Exception):
    """A run that started and failed. The command exits 1."""


class DivergedError(RunError):
    """The learner's numbers stopped being finite, so its state must not be saved."""


class WorkerLost(RunError):
    """A process died or froze, or an environment crashed. A new one may do better."""


class SaveError(RunError):
    """A checkpoint could not be written. The earlier ones are whole."""


def warn(message: str) -> None:
    say(f"warning: {message}\n", sys.stderr)


def print_error(message: str) -> None:
    say("error: " + message.replace("\n", "\n       ") + "\n", sys.stderr)


def suggest(word: str, choices: Iterable[str], otherwise: str | None = None) -> str:
    """A sentence that names the nearest choice. When none is near: `otherwise`, or the choices."""
    by_lower = {choice.lower(): choice for choice in sorted(choices)}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    if nearest:
        return f"Did you mean {by_lower[nearest[0]]}?"
    names = list(by_lower.values())
    return otherwise or f"Choose from {', '.join(names[:12])}{', ...' if len(names) > 12 else '.'}"


def describe(error: BaseException) -> str:
    """An exception's type and message, and the line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    if isinstance(error, SystemExit):
        return f"SystemExit, by calling sys.exit({'' if error.code is None else repr(error.code)}){place}"
    return f"{type(error).__name__}: {error}{place}"


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
