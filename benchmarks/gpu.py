"""Within ten minutes and with no network: runs the GPU tests, times the learners beside an eager loop, and trains Pong.

Each stage has a time limit, and one that fails leaves the others to run. The timings need only torch, NumPy, numba,
optree and pydantic. Without Ray, the tests that need it are left out and Pong trains in one process.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
_HAS_RAY = importlib.util.find_spec("ray") is not None
_PONG_S, _PONG_TARGET = 150, 18


def python(limit_s: float, *arguments: Any, **options: Any) -> Any:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command, env = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": path}
    return subprocess.run(command, cwd=ROOT, env=env, timeout=limit_s, check=True, text=True, **options).stdout


def tests(_: Path) -> str:
    python(180, "-m", "pytest", "-m", "gpu", "-v", "tests/learning", "tests/replay", *["tests/distributed"] * _HAS_RAY)
    return "passed" if _HAS_RAY else "passed, but for those that need Ray"


def learners(_: Path) -> dict[str, dict[str, float]]:
    results = json.loads(python(170, "benchmarks/gpu_learners.py", stdout=subprocess.PIPE).splitlines()[-1])
    print(f"| Updates a second | {' | '.join(results)} |\n|---|---|---|")
    for row in next(iter(results.values())):
        print(f"| {row} | {' | '.join(f'{rates[row]:.1f}' for rates in results.values())} |")
    return results


def pong(folder: Path) -> dict[str, Any]:
    """With sticky actions of 0.25."""
    cores = max(1, (os.cpu_count() or 1) - 3)
    alone = ["cluster.runtime=inline", "cluster.num_env_runners=1", "cluster.num_envs_per_env_runner=128"]
    alone += ["cluster.num_gpus_per_env_runner=1", f"+env.kwargs.num_threads={cores}", "evaluation.episodes=3"]
    layout = [f"cluster.num_env_runners={cores}"] if _HAS_RAY else alone
    stop = [f"stop.time_s={_PONG_S}", f"stop.eval_return={_PONG_TARGET}", "checkpoint.replay=false"]
    python(
        240, "-m", "rlpipe", "experiment=atari_gpu", "env.game=pong", *layout, *stop, "logger=none", f"run_dir={folder}"
    )
    rows = map(json.loads, (folder / "evaluations.jsonl").read_text().splitlines())
    return {"layout": layout, "evaluations": [[row[key] for key in ("time_s", "env_steps", "mean")] for row in rows]}


def main() -> None:
    stages = {stage.__name__: stage for stage in (tests, learners, pong)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"default: {' '.join(stages)}")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks" / "results" / "gpu.json")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(stages):
        parser.error(f"unknown stage {unknown.pop()}")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    results: dict[str, Any] = {
        "machine": f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}"
    }
    for name in args.stages or stages:
        try:
            results[name] = stages[name](ROOT / "outputs" / "benchmarks" / time.strftime(f"%Y%m%d-%H%M%S-gpu-{name}"))
        except subprocess.SubprocessError as error:
            results.setdefault("failed", {})[name] = str(error)
        args.out.write_text(json.dumps(results) + "\n")
    print(json.dumps(results))
    sys.exit("failed" in results)


if __name__ == "__main__":
    main()
