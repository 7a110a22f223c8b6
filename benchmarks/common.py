"""What the benchmarks share: running the command, and keeping results."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from rlpipe.spec.job import Job

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"


def new_run_dir(name: str) -> Path:
    return ROOT / "outputs" / "benchmarks" / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"


def train(name: str, overrides: list[str]) -> tuple[Path, float]:
    """Run `rlpipe` as a user would. Returns the run's folder, and the seconds from the command's start to its end."""
    run_dir = new_run_dir(name)
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "rlpipe", *overrides, f"run_dir={run_dir}"], check=True, cwd=ROOT)
    return run_dir, time.perf_counter() - start


def in_process(script: str, *arguments: Any, python: str = sys.executable) -> Any:
    """What a script of this folder prints last, as JSON."""
    command = [python, str(ROOT / "benchmarks" / script), *map(str, arguments)]
    found = json.loads(subprocess.check_output(command, text=True, cwd=ROOT).splitlines()[-1])
    print(script, *arguments, found, flush=True)
    return found


def job_of(overrides: list[str]) -> Job:
    from rlpipe.config.compose import compose
    from rlpipe.config.preflight import prepare

    return prepare(*compose(overrides), print, on_this_machine=False)


def rate_of(step: Callable[[], Any], seconds: float) -> float:
    """Calls a second, after two that do not count."""
    step()
    step()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        step()
        count += 1
    return count / elapsed


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def machine() -> str:
    import torch

    name = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        name = next(
            (line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line), name
        )
    return f"{os.cpu_count()} cores of {name} ({torch.backends.cpu.get_cpu_capability()})"


def save(name: str, result: dict[str, Any]) -> None:
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(result | {"machine": machine()}) + "\n")


def load(name: str) -> dict[str, Any] | None:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def spread(values: Sequence[float], form: str = ",.0f", unit: str = "") -> str:
    """The median of several seeds or rounds, and their range, so that a bad one stays in sight."""
    middle, low, high = (format(pick(values), form) for pick in (median, min, max))
    return middle + unit + ("" if low == high else f" ({low} to {high})")


def markdown(rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def replace_table(page: str, name: str, rows: list[list[str]]) -> None:
    """Rewrite the table between a docs page's two `<!-- name -->` lines."""
    path, mark = ROOT / "docs" / page, f"<!-- {name} -->\n"
    before, _, after = path.read_text().split(mark)
    path.write_text(mark.join([before, markdown(rows), after]))
    print(markdown(rows))
