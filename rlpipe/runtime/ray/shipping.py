"""Selects the files of a working directory that are sent to a cluster, for both `cluster=existing` and the launcher."""

import contextlib
import fnmatch
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

MOST_BYTES = 100_000_000
TOO_LARGE = f"to stay within {MOST_BYTES // 10**6} MB"

# No job needs these, so they are left out without a warning.
_CLUTTER = (".git", ".git?*", ".rayignore", ".*_cache", ".DS_Store", "__pycache__", "*.egg-info", "node_modules")
_CLUTTER_AT_THE_TOP = ("outputs", "wandb", "rlpipe")  # a checkout's rlpipe/ would hide the installed package
# A folder that contains one of these is a Python environment or rlpipe's own output, and is left out too.
_CLUTTER_MARKS = ("pyvenv.cfg", "conda-meta", "metrics.jsonl", "sweep.json", "launch.json")

_CREDENTIAL = "may hold credentials"
_BY_NAME = {
    _CREDENTIAL: (
        *("*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "id_rsa", "id_ecdsa", "id_ed25519"),
        *("*.tfstate*", "*.tfvars", "*.tfvars.json", "*.env", "kubeconfig", "credentials.json"),
    ),
    "hidden": (".*",),
    "videos": ("*.gif", "*.webm", "*.mp4"),
    "skipped by Ray": ("venv",),
}
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----")
_LARGEST_KEY_BYTES = 20_000
_MOST_NAMED = 20  # for each reason


@dataclass
class Shipment:
    """The files that are sent to the cluster, and those that are left out. All paths are relative to `root`."""

    root: Path
    sizes: dict[Path, int] = field(default_factory=dict)  # the size in bytes of each file that is sent
    left_out: dict[str, list[Path]] = field(default_factory=dict)  # by the reason

    def copy_to(self, folder: Path) -> None:
        for path in self.sizes:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.root / path, folder / path)

    def describe_left_out(self) -> str:
        """List the files that were left out, with one line for each reason. Return "" if a job could miss none."""
        lines = []
        for reason, paths in self.left_out.items():
            names = [f"{path}{'/' * (self.root / path).is_dir()}" for path in paths[:_MOST_NAMED]]
            more = f" and {len(paths) - _MOST_NAMED:,} more" if len(paths) > _MOST_NAMED else ""
            lines.append(f"  {', '.join(names)}{more} ({reason})")
        return "\n".join(["these files do not travel to the cluster:", *lines]) if lines else ""


def select(root: Path, exclude: Sequence[str] = (), skip: Path | None = None, reads_ignores: bool = True) -> Shipment:
    """Select the files below `root` to send.

    `exclude` holds more globs to leave out. `skip` is a folder to leave out without a warning, such as the run folder.
    """
    shipment, ignored = Shipment(root), _Ignored(root)

    def travels(path: Path) -> bool:
        whole = root / path
        if whole == skip or str(path) in _CLUTTER_AT_THE_TOP or _matches(path, _CLUTTER) or _is_marked(whole):
            return False
        rules = (_BY_NAME | {"in launch.exclude": exclude}).items()
        reason = next((reason for reason, globs in rules if _matches(path, globs)), None)
        if reason := reason or (reads_ignores and ignored.reason(path)) or _fault_in_contents(whole):
            shipment.left_out.setdefault(reason, []).append(path)
        return not reason

    for folder, folders, names in os.walk(root, followlinks=True):
        here = Path(folder).relative_to(root)
        above = {path.resolve() for path in (Path(folder), *Path(folder).parents)}  # a symlink may form a loop
        folders[:] = [
            name for name in sorted(folders) if Path(folder, name).resolve() not in above and travels(here / name)
        ]
        for path in (here / name for name in sorted(names) if Path(folder, name).is_file()):
            if travels(path):
                shipment.sizes[path] = (root / path).stat().st_size
    excess = sum(shipment.sizes.values()) - MOST_BYTES
    for path in sorted(shipment.sizes, key=lambda path: (path.suffix == ".py", -shipment.sizes[path])):
        if excess > 0:
            excess -= shipment.sizes.pop(path)
            shipment.left_out.setdefault(TOO_LARGE, []).append(path)
    return shipment


def _matches(path: Path, globs: Iterable[str]) -> bool:
    return any(fnmatch.fnmatch(str(path) if "/" in glob else path.name, glob) for glob in globs)


def _is_marked(path: Path) -> bool:
    return any(os.path.lexists(path / mark) for mark in _CLUTTER_MARKS)


def _fault_in_contents(path: Path) -> str | None:
    """Return why the file is left out if it is unreadable or contains a private key, and otherwise None.

    The contents are checked because a key file can have any name, such as a Google service account's JSON file.
    """
    if not os.access(path, os.R_OK):
        return "not readable"
    is_small = path.is_file() and path.suffix != ".py" and path.stat().st_size <= _LARGEST_KEY_BYTES
    return _CREDENTIAL if is_small and _PRIVATE_KEY.search(path.read_bytes()) else None


class _Ignored:
    """Applies .gitignore and .rayignore files.

    Git is asked where possible, since it knows its rules best. Outside a repository and inside a nested one, this class
    reads the .gitignore files itself.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._specs: dict[Path, GitIgnoreSpec | None] = {}

    def reason(self, path: Path) -> str | None:
        is_nested = any((self._root / folder / ".git").exists() for folder in path.parents[:-1])
        by_git = self._listed(path, ".gitignore") if self._by_git is None or is_nested else path in self._by_git
        return "ignored by git" if by_git else "in .rayignore" if self._listed(path, ".rayignore") else None

    @functools.cached_property
    def _by_git(self) -> set[Path] | None:
        command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
        try:
            listed = subprocess.run(command, cwd=self._root, capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            return None
        paths = {Path(os.fsdecode(name)) for name in listed.split(b"\0") if name}
        # If git ignores the whole folder, treat it as being outside the repository.
        return None if Path() in paths else paths

    def _listed(self, path: Path, name: str) -> bool:
        slash = "/" * (self._root / path).is_dir()
        for folder in path.parents:  # the nearest file decides
            spec = self._spec(self._root / folder / name)
            if spec and (verdict := spec.check_file(f"{path.relative_to(folder)}{slash}").include) is not None:
                return verdict
        return False

    def _spec(self, file: Path) -> GitIgnoreSpec | None:
        if file not in self._specs:
            self._specs[file] = None
            with contextlib.suppress(OSError):
                self._specs[file] = GitIgnoreSpec.from_lines(file.read_text("utf-8", "replace").splitlines())
        return self._specs[file]
