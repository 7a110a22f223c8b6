"""What is sent to a cluster: the user's code, the installed rlpipe, and the versions of its dependencies."""

import base64
import contextlib
import hashlib
import importlib
import re
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from rlpipe.launch.datasets import how_to_keep_on_the_nodes
from rlpipe.launch.plan import Plan
from rlpipe.runtime.ray import shipping
from rlpipe.spec.errors import ConfigError

_ENVIRONMENT_EXTRAS = ("minari", "minatar", "minigrid", "mujoco", "pettingzoo")  # sent if installed here
CONFIG_DIR = "rlpipe-conf"  # where the cluster finds --config-dir


def copy_code(plan: Plan, to: Path, exclude: Sequence[str], launch_folder: Path) -> str:
    """Copy the user's code to `to`, and return a description of the files that were left out.

    The copy is a snapshot, so that a restart days later runs the same code that started the run.
    """
    code = shipping.select(Path(plan.work_dir), exclude, launch_folder)
    if large := code.left_out.get(shipping.TOO_LARGE):  # a new cluster could not get these files in any other way
        raise too_large(plan, code.root, [*code.sizes, *large], f"{shipping.MOST_BYTES // 10**6} MB")
    to.mkdir()
    code.copy_to(to)
    if plan.config_dir:
        configs = shipping.select(Path(plan.config_dir), skip=launch_folder, reads_ignores=False)
        configs.sizes = {path: size for path, size in configs.sizes.items() if path.suffix == ".yaml"}
        configs.copy_to(to / CONFIG_DIR)
    return code.describe_left_out()


def too_large(plan: Plan, root: Path, files: Sequence[Path], limit: str) -> ConfigError:
    # A folder that holds a dataset is split into its parts, so that the advice never leaves out the dataset too.
    split = {Path(), *(folder for dataset in plan.datasets for folder in Path(dataset).parents)}
    sizes: dict[str, int] = {}
    for path in files:
        part = str(next(part for part in (*reversed(path.parents), path) if part not in split))
        sizes[part] = sizes.get(part, 0) + (root / path).stat().st_size
    largest = max(sizes, key=sizes.__getitem__)
    if any(map(Path(largest).is_relative_to, plan.datasets)):
        return ConfigError(
            f"the working directory is sent with the job, and holds more than {limit}; the dataset {largest} is its "
            f"largest part.\nKeep the dataset on the nodes instead. {how_to_keep_on_the_nodes(plan.settings['target'])}"
        )
    return ConfigError(
        f"the working directory is sent with the job, and holds more than {limit}; {largest} is its largest part.\n"
        f"Leave that out with 'launch.exclude=[{largest}]', or start from a folder that holds only your code."
    )


def write_package(to: Path, wanted: Sequence[str]) -> None:
    """Write rlpipe as a wheel, and a requirements.txt that pins the versions installed on this machine."""
    to.mkdir()
    ours = metadata.distribution("rlpipe")
    info = f"rlpipe-{ours.version}.dist-info"
    described = ours.read_text("METADATA") or ours.read_text("PKG-INFO")  # the latter in a checkout's egg-info
    texts = {"METADATA": described, "entry_points.txt": ours.read_text("entry_points.txt")}
    files = {f"{info}/{name}": (text or "").encode() for name, text in texts.items()}
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: rlpipe\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    for package in ("rlpipe", "rlpipe.conf", "rlpipe.launchers"):  # separate folders in an editable install
        root = Path(importlib.import_module(package).__path__[0])
        for path in shipping.select(root, skip=to, reads_ignores=False).sizes:
            files[f"{package.replace('.', '/')}/{path.as_posix()}"] = (root / path).read_bytes()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(to / f"rlpipe-{ours.version}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)

    lines = []
    for requirement in ours.requires or []:
        name, _, marker = re.sub(r"[<>=!~][^;]*(?=;|$)", "", requirement, count=1).partition(";")
        brings_environments = any(f'"{extra}"' in marker for extra in _ENVIRONMENT_EXTRAS)
        if not marker or (brings_environments and _pinned(name) != name):
            lines.append(_pinned(name))
    (to / "requirements.txt").write_text("\n".join([*lines, *map(_pinned, wanted)]) + "\n", encoding="utf-8")


def _pinned(requirement: str) -> str:
    """Pin a bare package name to the version installed here, without a local suffix such as +cpu."""
    if bare := re.fullmatch(r"([\w.-]+)(\[.*\])?", requirement.strip()):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return f"{bare[0]}=={metadata.version(bare[1]).partition('+')[0]}"
    return requirement


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
