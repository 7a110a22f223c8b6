"""Downloads what benchmarks/gpu.py needs on a Linux machine that has torch, NumPy, numba and pytest, but no network.

Copy the folder to that machine with the clone, and give it to gpu.py as --wheels.
"""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_BYTES = 55e6  # so that the folder is small enough to travel with the clone

# All that an inline run on Atari imports, with what those import in turn. Ray and wandb alone would not fit.
_WITH_WHEELS = """
    ale-py annotated-types cloudpickle farama-notifications gymnasium hydra-core lz4 markdown-it-py mdurl omegaconf
    optree packaging pathspec psutil pydantic pydantic-core pygments pyyaml rich safetensors typing-extensions
    typing-inspection
"""
_PURE_PYTHON_WITHOUT_A_WHEEL = "antlr4-python3-runtime"
_GLIBC_VERSIONS = ["2014", *(f"_2_{minor}" for minor in range(17, 29))]  # pip takes only those that are named


def pip(*arguments: str | Path) -> None:
    pinned = ["--quiet", "--no-deps", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([sys.executable, "-m", "pip", *arguments, *pinned], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "outputs" / "gpu-wheels")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="that machine's version, as 3.12")
    parser.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"], help="that machine's")
    args = parser.parse_args()
    if any(args.folder.glob("*.whl")):
        parser.error(f"{args.folder} already holds wheels, which may be for another Python. Name an empty folder.")

    machine = [f"--python-version={args.python}", "--implementation=cp", "--only-binary=:all:"]
    machine += [f"--platform=manylinux{glibc}_{args.processor}" for glibc in _GLIBC_VERSIONS]
    pip("download", "--dest", args.folder, *machine, *_WITH_WHEELS.split())
    pip("wheel", "--wheel-dir", args.folder, _PURE_PYTHON_WITHOUT_A_WHEEL)

    size = sum(wheel.stat().st_size for wheel in args.folder.glob("*.whl"))
    print(f"{args.folder} holds {size / 1e6:.1f} MB of wheels for Python {args.python} on {args.processor}.")
    if size >= MOST_BYTES:
        sys.exit(f"That is more than the {MOST_BYTES / 1e6:.0f} MB that they may take.")


if __name__ == "__main__":
    main()
