"""Readies the code of any commit, so that this environment's Python runs it in place of the installed package."""

import compileall
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from common import ROOT

WORKING_TREE = "."
_EXPORTS = ROOT / "outputs" / "commits"
_DATA_PACKAGES = ("conf", "launchers")


@dataclass(frozen=True)
class Code:
    name: str  # the short hash, and then "+" for a working tree that differs from it
    folder: Path  # it holds the package

    @property
    def environ(self) -> dict[str, str]:
        """Ray's workers inherit the path, but do not look in the command's working directory first."""
        return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(self.folder), os.getenv("PYTHONPATH")]))}


def code_of(commit: str) -> Code:
    """It is byte-compiled, since under PYTHONDONTWRITEBYTECODE every process would compile it anew."""
    if commit == WORKING_TREE:
        is_changed = bool(_git("status", "--porcelain", "rlpipe", "conf"))
        code = Code(_short_hash("HEAD") + "+" * is_changed, ROOT)
    else:
        name = _short_hash(commit)
        code = Code(name, _EXPORTS / name)
        _export(code)
    compileall.compile_dir(code.folder / "rlpipe", quiet=1)
    return code


def _export(code: Code) -> None:
    """Lay the commit out as its wheel does, or an editable install would supply the working tree's configs."""
    if not code.folder.exists():
        unfinished = code.folder.with_suffix(".part")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        archive = _git("archive", code.name, "rlpipe", *_DATA_PACKAGES)
        subprocess.run(["tar", "-x", "-C", unfinished], input=archive, check=True)
        for package in _DATA_PACKAGES:
            (unfinished / package).rename(unfinished / "rlpipe" / package)
        unfinished.rename(code.folder)
    # A commit keeps the workloads that it has, because they turn off what its own defaults add to the work.
    own = _git("ls-tree", "--name-only", f"{code.name}:conf/experiment").decode().split()
    for workload in (ROOT / "conf" / "experiment").glob("bench_*.yaml"):
        if workload.name not in own:
            shutil.copy(workload, code.folder / "rlpipe" / "conf" / "experiment")


def has_algorithm(code: Code, name: str) -> bool:
    return code.folder == ROOT or (code.folder / "rlpipe" / "conf" / "algorithm" / f"{name}.yaml").exists()


def _short_hash(commit: str) -> str:
    try:
        return _git("rev-parse", "--short", "--verify", "--quiet", f"{commit}^{{commit}}").decode().strip()
    except subprocess.CalledProcessError:
        sys.exit(f"{commit} is not a commit.\nName one that git knows, or {WORKING_TREE} for the working tree.")


def _git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=ROOT)
