"""What travels to a cluster: the user's code, this very rlpipe, and the versions of what it needs."""

import base64
import contextlib
import fnmatch
import hashlib
import importlib
import os
import re
import shutil
import subprocess
import zipfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from rlpipe.core.errors import ConfigError
from rlpipe.launch.plan import PLAN_FILE, Plan

_ENVIRONMENT_EXTRAS = ("minari", "minatar", "minigrid", "mujoco", "pettingzoo")  # travel if they are installed
CONFIG_DIR = "rlpipe-conf"  # where the cluster finds --config-dir
_NEVER = (".*", "__pycache__", "*.egg-info", "*.pem", "*.tfstate*", "*.gif", "*.webm", "*.mp4")
# A checkout's rlpipe/ would hide the installed package, and lacks conf/.
_NOT_AT_THE_TOP = ("outputs", "wandb", "rlpipe")
_MARKS = ("pyvenv.cfg", "conda-meta", "metrics.jsonl", "sweep.json", PLAN_FILE)  # of folders that hold no code
_MOST_BYTES = 100_000_000


def copy_code(plan: Plan, to: Path, exclude: Sequence[str], launch_folder: Path) -> None:
    """A snapshot, so that a restart days later runs the code that started the run."""
    work_dir, total = Path(plan.work_dir), 0
    sources: dict[Path, Path] = {}
    for path in _code_files(work_dir, exclude, launch_folder):
        sources[path] = work_dir / path
        if (total := total + sources[path].stat().st_size) > _MOST_BYTES:
            raise too_large(work_dir, list(sources), f"{_MOST_BYTES // 10**6} MB")
    if plan.config_dir:
        configs = _code_files(Path(plan.config_dir), (), launch_folder, git=False)
        sources |= {CONFIG_DIR / path: plan.config_dir / path for path in configs if path.suffix == ".yaml"}
    to.mkdir()
    for path, source in sources.items():
        (to / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, to / path)


def too_large(root: Path, files: Sequence[Path], limit: str) -> ConfigError:
    sizes: dict[str, int] = {}
    for path in files:
        sizes[path.parts[0]] = sizes.get(path.parts[0], 0) + (root / path).stat().st_size
    largest = max(sizes, key=sizes.__getitem__)
    return ConfigError(
        f"the working directory travels with the job, and holds more than {limit}; {largest} is its largest part.\n"
        f"Leave that out with 'launch.exclude=[{largest}]', or start from a folder that holds only your code."
    )


def _code_files(root: Path, exclude: Sequence[str], out: Path, git: bool = True) -> Iterator[Path]:
    ignored = _ignored_by_git(root) if git else set()

    def stays(path: Path) -> bool:
        named = any(
            fnmatch.fnmatch(path.name, glob) or fnmatch.fnmatch(str(path), glob) for glob in (*_NEVER, *exclude)
        )
        return named or path in ignored or str(path) in _NOT_AT_THE_TOP or root / path == out

    def holds_code(folder: Path) -> bool:
        return not any(os.path.lexists(folder / mark) for mark in _MARKS)

    for folder, folders, names in os.walk(root, followlinks=True):
        here = Path(folder).relative_to(root)
        above = {path.resolve() for path in (Path(folder), *Path(folder).parents)}  # a link may lead back up
        folders[:] = sorted(
            name
            for name in folders
            if not stays(here / name) and holds_code(Path(folder, name)) and Path(folder, name).resolve() not in above
        )
        yield from (here / name for name in sorted(names) if not stays(here / name) and Path(folder, name).is_file())


def _ignored_by_git(root: Path) -> set[Path]:
    command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    with contextlib.suppress(OSError):
        listed = subprocess.run(command, cwd=root, capture_output=True, check=False).stdout
        return {Path(os.fsdecode(name)) for name in listed.split(b"\0") if name}
    return set()


def write_package(to: Path, wanted: Sequence[str]) -> None:
    """rlpipe as a wheel, and a requirements.txt with the versions that are installed here."""
    to.mkdir()
    ours = metadata.distribution("rlpipe")
    info = f"rlpipe-{ours.version}.dist-info"
    described = ours.read_text("METADATA") or ours.read_text("PKG-INFO")  # the latter in a checkout's egg-info
    texts = {"METADATA": described, "entry_points.txt": ours.read_text("entry_points.txt")}
    files = {f"{info}/{name}": (text or "").encode() for name, text in texts.items()}
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: rlpipe\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    for package in ("rlpipe", "rlpipe.conf", "rlpipe.launchers"):  # apart, in an editable install
        root = Path(importlib.import_module(package).__path__[0])
        for path in _code_files(root, (), to, git=False):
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
    """A bare name gets the version that is installed here, less a suffix such as +cpu."""
    if bare := re.fullmatch(r"([\w.-]+)(\[.*\])?", requirement.strip()):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return f"{bare[0]}=={metadata.version(bare[1]).partition('+')[0]}"
    return requirement


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
