"""Runs the checks that are too slow for CI, and records the commit on which each part last passed."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree


class Part(NamedTuple):
    command: list[str]
    is_pytest: bool = True  # then the command is also asked for a report, which shows the skipped tests


_SLOW = [sys.executable, "-m", "pytest", "-m", "slow"]
_FOLDERS = ("distributed", "games", "interop", "runs", "sources", "sweeps")  # those with the most slow tests
_FAULTS = "tests/runs/test_random_faults.py::test_random_faults"


def _fault_rounds(seeds: range) -> Part:
    return Part(["env", "RLPIPE_FAULT_ROUNDS=200", *_SLOW, *(f"{_FAULTS}[{seed}-5]" for seed in seeds)])


PARTS = {
    **{f"slow-{folder}": Part([*_SLOW, f"tests/{folder}", f"--deselect={_FAULTS}["]) for folder in _FOLDERS},
    "slow-others": Part([*_SLOW, "tests", *(f"--ignore=tests/{folder}" for folder in (*_FOLDERS, "launch"))]),
    **{f"faults-{1 + i}": _fault_rounds(range(1 + 10 * i, 11 + 10 * i)) for i in range(4)},
    "soak": Part([sys.executable, "benchmarks/endurance.py", "soak", "--no-save"], is_pytest=False),
    "launchers": Part(["env", f"PYTHON={sys.executable}", "tests/launch/check.sh"]),
}


class Record(NamedTuple):
    passed_on: str | None = None  # the commit on which the part last passed
    tried_on: str | None = None
    problem: str | None = None  # of the last try


class Checkout:
    def __init__(self, root: Path) -> None:
        self._root, self._records = root, root / "outputs" / "release"

    def clean_commit(self) -> str | None:
        """The commit that is checked out. None if a file differs from it, or is new and not ignored."""
        return (
            None if self._git("status", "--porcelain", "--untracked-files=normal") else self._git("rev-parse", "HEAD")
        )

    def record(self, name: str) -> Record:
        path = self._records / f"{name}.json"
        return Record(**json.loads(path.read_text())) if path.exists() else Record()

    def has_passed(self, name: str, commit: str | None) -> bool:
        """A later try that failed on the same commit cancels a pass."""
        record = self.record(name)
        return commit is not None and record.tried_on == commit and record.problem is None

    def run(self, name: str, part: Part, commit: str) -> None:
        before, report = self.record(name).passed_on, self._records / f"{name}.xml"
        self._save(name, Record(before, commit, "it has not finished"))
        report.unlink(missing_ok=True)
        command = [*part.command, f"--junitxml={report}"] if part.is_pytest else part.command
        env = os.environ | {"PYTEST_ADDOPTS": ""}  # the user's options could leave tests out
        if status := subprocess.run(command, cwd=self._root, env=env).returncode:
            problem: str | None = f"it exited with status {status}"
        elif self.clean_commit() != commit:
            problem = "the working tree changed while it ran"
        else:
            problem = _problem_in(report) if part.is_pytest else None
        self._save(name, Record(before if problem else commit, commit, problem))

    def _save(self, name: str, record: Record) -> None:
        self._records.mkdir(parents=True, exist_ok=True)
        (draft := self._records / f"{name}.draft").write_text(json.dumps(record._asdict()))
        draft.replace(self._records / f"{name}.json")

    def _git(self, *arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=self._root, text=True).strip()


def _problem_in(report: Path) -> str | None:
    """pytest exits with status 0 even if it has skipped every test."""
    tests = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    if reasons := [skip.get("message", "") for test in tests for skip in test.iter("skipped")]:
        return f"it skipped {len(reasons)} of {len(tests)} tests ({'; '.join(sorted(set(reasons)))})"
    return None if tests else "it ran no test"


def _show(checkout: Checkout, names: Sequence[str], commit: str | None) -> None:
    print(f"The commit is {commit[:7]}." if commit else "The working tree has changes, so no part counts.")
    for name in names:
        passed_on, tried_on, problem = checkout.record(name)
        history = f"last passed on {passed_on[:7]}" if passed_on else "never passed"
        history += f"; on {tried_on[:7]}, {problem}" if tried_on and problem else ""
        print(f"{name:<18}{'passed' if checkout.has_passed(name, commit) else 'TO DO':<8}{history}")


def main(arguments: Sequence[str], parts: Mapping[str, Part], root: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"{' '.join(parts)}; default: those that have not passed on this commit"
    )
    parser.add_argument("--status", action="store_true", help="only show the state of the parts")
    args, checkout = parser.parse_args(arguments), Checkout(root)
    if unknown := [name for name in args.names if name not in parts]:
        parser.error(f"there is no part {unknown[0]}.\nChoose from {', '.join(parts)}.")
    commit = checkout.clean_commit()
    if not args.status:
        for name in args.names or [name for name in parts if not checkout.has_passed(name, commit)]:
            if commit is None or checkout.clean_commit() != commit:
                parser.error(
                    "the working tree has changed, so no result would count.\nCommit or stash, and start again."
                )
            print(f"Running {name}.", flush=True)
            checkout.run(name, parts[name], commit)
    commit = checkout.clean_commit()
    _show(checkout, list(parts), commit)
    return 0 if all(checkout.has_passed(name, commit) for name in args.names or parts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], PARTS, Path(__file__).resolve().parents[1]))
