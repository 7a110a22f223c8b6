"""Runs what needs a GPU on the simulated one. That patches torch for good, so it gets processes of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

ROOT = Path(__file__).parents[2]
PATIENCE_S = 900  # only ends a hang

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")


def test_the_gpu_tests_pass():
    """`make test-gpu` runs them one by one."""
    report = Path("report.xml").resolve()
    command = [sys.executable, "-m", "simulated_gpu", "pytest", "-m", "gpu", "--tb=short", f"--junitxml={report}"]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {skipped.get("message") for skipped in ElementTree.parse(report).iter("skipped")} == {"needs a real GPU"}


@pytest.mark.slow
def test_the_benchmark_times_the_learners_and_trains_pong_without_ray_or_wandb():
    for name in ("ray", "wandb"):
        Path(f"{name}.py").write_text(f"raise ModuleNotFoundError('no {name} here', name='{name}')")
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "learners", "pong", "--simulated", "--out=gpu.json"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(Path.cwd())}, check=True, timeout=PATIENCE_S)
    results = json.loads(Path("gpu.json").read_text())
    assert results["machine"].startswith("a simulated GPU") and len(results["learners"]) == 2
    assert results["pong"]["evaluations"][-1][1] >= 200
