"""Downloads what benchmarks/gpu.py needs on a Linux machine that has no network.

That machine must have torch, NumPy, numba, pandas, pyarrow and pytest. Copy the folder there with the clone, and give
it to gpu.py as --wheels.
"""

import argparse
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_BYTES = 55e6  # so that the folder is small enough to travel with the clone

# All that a run on Atari imports, with what those import in turn. wandb would not fit.
_WITH_WHEELS = """
    ale-py annotated-types attrs certifi charset-normalizer click cloudpickle farama-notifications gymnasium hydra-core
    idna jsonschema jsonschema-specifications lz4 markdown-it-py mdurl minari msgpack omegaconf optree packaging
    pathspec protobuf psutil pydantic pydantic-core pygments pyyaml ray referencing requests rich rpds-py safetensors
    tensorboardX typing-extensions typing-inspection urllib3
"""
_UNUSED_PARTS_OF_RAY = ("ray/jars/", "ray/dashboard/client/")  # its Java runtime, and its dashboard's pages
_PURE_PYTHON_WITHOUT_A_WHEEL = "antlr4-python3-runtime"
_GLIBC_VERSIONS = ["2014", *(f"_2_{minor}" for minor in range(17, 29))]  # pip takes only those that are named


def pip(*arguments: str | Path) -> None:
    pinned = ["--quiet", "--no-deps", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([sys.executable, "-m", "pip", *arguments, *pinned], check=True)


def shrink(wheel: Path) -> None:
    """Packs Ray's wheel again, at less than half its size. Python can unpack the result, but pip may not."""
    smaller = wheel.with_suffix(".part")
    with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(smaller, "w") as kept:
        for member in whole.infolist():
            if not member.filename.startswith(_UNUSED_PARTS_OF_RAY):
                kept.writestr(member, whole.read(member), zipfile.ZIP_LZMA)
    smaller.replace(wheel)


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
    shrink(*args.folder.glob("ray-*.whl"))

    size = sum(wheel.stat().st_size for wheel in args.folder.glob("*.whl"))
    print(f"{args.folder} holds {size / 1e6:.1f} MB of wheels for Python {args.python} on {args.processor}.")
    if size >= MOST_BYTES:
        sys.exit(f"That is more than the {MOST_BYTES / 1e6:.0f} MB that they may take.")


if __name__ == "__main__":
    main()
