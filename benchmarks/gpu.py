"""Within ten minutes and with no network: runs the GPU tests, times the learners beside an eager loop, and trains Pong.

Each stage has a time limit, and one that fails leaves the others to run. It works from a bare clone and installs
nothing. On a machine that lacks Ray or rlpipe's other dependencies, give it the folder that gpu_wheels.py fills.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
_PONG_S, _PONG_TARGET = 150, 18
_SIMULATED_PATIENCE = 5  # times each limit
# The simulated device exists in one process only.
_SIMULATED_PONG = ["cluster.runtime=inline", "cluster.num_env_runners=1", "cluster.num_gpus_per_env_runner=1"]
_SIMULATED_PONG += ["cluster.num_envs_per_env_runner=2", "algorithm.batch_size=8", "replay.samples_per_insert=1"]
_SIMULATED_PONG += ["replay.capacity=2000", "replay.learning_starts=100", "stop.env_steps=200"]
_SIMULATED_PONG += ["evaluation.max_episode_steps=20", "evaluation.episodes=3"]
_DESCRIBE = """
import json, torch
from rlpipe.compat.machine import num_cores
print(json.dumps([torch.cuda.is_available() and torch.cuda.get_device_name(), num_cores(), torch.__version__]))
"""


@dataclass
class Machine:
    site: Path  # holds the clone's package, and the wheels' packages
    is_simulated: bool

    def python(self, limit_s: float, module: str, *arguments: Any, **options: Any) -> Any:
        path = [self.site, ROOT / "tests", ROOT / "benchmarks", *filter(None, [os.environ.get("PYTHONPATH")])]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
        # Without -P, the clone's own rlpipe/ would come first, and it lacks the configs.
        command = [sys.executable, "-P", "-m", *["simulated_gpu"] * self.is_simulated, module, *map(str, arguments)]
        limit_s *= _SIMULATED_PATIENCE if self.is_simulated else 1
        return subprocess.run(command, cwd=ROOT, env=env, timeout=limit_s, check=True, text=True, **options).stdout

    def result_of(self, limit_s: float, module: str, *arguments: Any) -> Any:
        return json.loads(self.python(limit_s, module, *arguments, stdout=subprocess.PIPE).splitlines()[-1])


def lay_out(site: Path, wheels: list[Path]) -> None:
    """As an install would, though this needs no pip."""
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                Path(archive.extract(member, site)).chmod(0o755)  # Ray's wheel holds programs
    for folder, place in (("rlpipe", "rlpipe"), ("conf", "rlpipe/conf"), ("launchers", "rlpipe/launchers")):
        shutil.copytree(ROOT / folder, site / place)
    (site / "describe_machine.py").write_text(_DESCRIBE)


def tests(machine: Machine, cores: int) -> str:
    machine.python(180, "pytest", "-m", "gpu", "-v", "-p", "no:cacheprovider")
    return "passed, but for those that need a real GPU" if machine.is_simulated else "passed"


def learners(machine: Machine, cores: int) -> dict[str, dict[str, float]]:
    results = machine.result_of(170, "gpu_learners", f"--threads={min(4, cores)}", *["--tiny"] * machine.is_simulated)
    print(f"| Updates a second | {' | '.join(results)} |\n|---|---|---|")
    for row in next(iter(results.values())):
        print(f"| {row} | {' | '.join(f'{rates[row]:.1f}' for rates in results.values())} |")
    return results


def pong(machine: Machine, cores: int) -> dict[str, Any]:
    """With sticky actions of 0.25."""
    folder, acting = ROOT / "outputs" / "benchmarks" / time.strftime("%Y%m%d-%H%M%S-gpu-pong"), max(1, cores - 3)
    folder = machine.site / "pong" if machine.is_simulated else folder  # such a run is not worth keeping
    layout = _SIMULATED_PONG if machine.is_simulated else [f"cluster.num_env_runners={acting}"]
    run = ["experiment=atari_gpu", "env.game=pong", "logger=none", "checkpoint.replay=false", f"run_dir={folder}"]
    machine.python(240, "rlpipe", *run, *layout, f"stop.time_s={_PONG_S}", f"stop.eval_return={_PONG_TARGET}")
    rows = map(json.loads, (folder / "evaluations.jsonl").read_text().splitlines())
    return {"layout": layout, "evaluations": [[row[key] for key in ("time_s", "env_steps", "mean")] for row in rows]}


def main() -> None:
    stages = {stage.__name__: stage for stage in (tests, learners, pong)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"default: {' '.join(stages)}")
    parser.add_argument("--wheels", type=Path, help="the folder that gpu_wheels.py has filled")
    parser.add_argument("--simulated", action="store_true", help="try the stages out, tiny and on a simulated device")
    parser.add_argument("--out", type=Path, help="default: benchmarks/results/gpu.json, or in outputs/ if simulated")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(stages):
        parser.error(f"unknown stage {unknown.pop()}")
    wheels = sorted(args.wheels.glob("*.whl")) if args.wheels else []
    if args.wheels and not any("-cp{0}{1}-cp{0}{1}-".format(*sys.version_info) in wheel.name for wheel in wheels):
        version = "{}.{}".format(*sys.version_info)
        parser.error(f"{args.wheels} has no wheels for this Python. Run gpu_wheels.py with --python {version}.")
    out = args.out or ROOT / ("outputs/simulated-gpu.json" if args.simulated else "benchmarks/results/gpu.json")

    with tempfile.TemporaryDirectory(prefix="rlpipe-gpu-") as site:
        lay_out(Path(site), wheels)
        machine = Machine(Path(site), args.simulated)
        try:
            gpu, cores, torch_version = machine.result_of(60, "describe_machine")
        except subprocess.CalledProcessError:
            parser.error("a package is missing or broken, as the traceback above says. --wheels brings the usual ones.")
        if not gpu:
            parser.error("torch finds no GPU. --simulated tries the stages out without one.")
        results: dict[str, Any] = {"machine": f"{gpu}, {cores} cores, torch {torch_version}"}
        for name in args.stages or stages:
            try:
                results[name] = stages[name](machine, cores)
            except (subprocess.SubprocessError, OSError) as error:
                results.setdefault("failed", {})[name] = str(error)
            out.write_text(json.dumps(results) + "\n")
    print(json.dumps(results))
    sys.exit("failed" in results)


if __name__ == "__main__":
    main()
