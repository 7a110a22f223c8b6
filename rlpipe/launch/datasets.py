"""Checks that a run's dataset will reach the cluster, and estimates the memory that it takes there."""

import os
from collections.abc import Sequence
from pathlib import Path

from rlpipe.launch import variables
from rlpipe.launch.settings import Settings
from rlpipe.runtime.ray import shipping
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.job import Job

_ROOT = "MINARI_DATASETS_PATH"  # Minari looks for a dataset's id in the folder that this variable names.
# The name may be that of a dataset's data/ folder, of the dataset, or of a folder with one dataset for each policy.
_METADATA = ("metadata.json", "*/metadata.json", "*/data/metadata.json")
_WAYS = {"kubernetes": " by building it into launch.image", "existing": ""}


def shipped(trials: Sequence[Experiment], settings: Settings, launch_folder: Path) -> tuple[str, ...]:
    """Return the folders of the datasets that are sent with the job. Raise ConfigError if the nodes would lack one.

    An existing cluster is not judged, since its nodes may have the dataset on shared storage.
    """
    named = {("data.path", trial.data.path) for trial in trials}
    named |= {("replay.demonstrations", trial.replay.demonstrations) for trial in trials}
    names = sorted((key, name) for key, name in named if name)
    if not names or settings.target == "slurm":  # Slurm's nodes share this machine's files.
        return ()
    code, folders = shipping.select(Path.cwd(), settings.exclude, launch_folder), set()
    for key, name in names:
        if (cause := _why_not_sent(Path(name).expanduser(), code)) is None:
            folders.add(str(Path(name)))
        elif settings.target != "existing" and not _is_on_the_nodes(name, settings):
            raise ConfigError(
                f"{key}={name} would not reach the cluster, because {cause}.\n"
                f"Copy it to a folder of the working directory that is uploaded, and give {key} as a relative path. "
                f"Or keep a copy on the nodes. {how_to_keep_on_the_nodes(settings.target)}"
            )
    return tuple(sorted(folders))


def how_to_keep_on_the_nodes(target: str) -> str:
    return (
        f"To do so, move it to {os.environ.get(_ROOT, '~/.minari/datasets')}/ID on this machine, and name it by that "
        f"ID. Put a copy at /FOLDER/ID on every node{_WAYS.get(target, ' with launch.setup or launch.image')}, and add "
        f"+launch.env.{_ROOT}=/FOLDER."
    )


def size_in_memory(job: Job) -> int:
    """The bytes of one uncompressed copy of the job's largest dataset, or 0 if it has none."""
    from rlpipe.algorithms.modules import algorithms_of
    from rlpipe.algorithms.off_policy import OffPolicy
    from rlpipe.config.memory import bytes_per_logged_row
    from rlpipe.sources.dataset import count_rows

    sizes = [0]
    for policy, algorithm in algorithms_of(job).items():
        config = job.for_policy(policy).config
        if isinstance(algorithm, OffPolicy) and (config.is_offline or config.replay.demonstrations):
            sizes.append(bytes_per_logged_row(algorithm, config) * count_rows(config, final_rows=1))
    return max(sizes)


def _why_not_sent(folder: Path, code: shipping.Shipment) -> str | None:
    """Say why the job would not find the dataset among its uploaded files, or return None if it would."""
    stores = [metadata.parent for pattern in _METADATA for metadata in folder.glob(pattern)]
    if not stores:
        return "it is a Minari id on this machine, and only the working directory is uploaded"
    if folder.is_absolute() or ".." in folder.parts:
        return "the job runs in a copy of the working directory, and that path leads out of the copy"
    # `payload.too_large` refuses an upload that is over the limit, and names the part that is to blame.
    selected = {*code.sizes, *code.left_out.get(shipping.TOO_LARGE, ())}
    for file in (file for store in stores for file in sorted(store.rglob("[!.]*")) if file.is_file()):
        if file not in selected:
            for reason, paths in code.left_out.items():
                if path := next(filter(file.is_relative_to, paths), None):
                    return f"{path} is left out of the upload ({reason})"
            return "it lies in a folder that is never uploaded, such as outputs/ or a run folder"
    return None


def _is_on_the_nodes(name: str, settings: Settings) -> bool:
    """Whether `launch.env` names a folder of datasets on the nodes, and `name` is an id or a path in that folder."""
    if _ROOT not in settings.env:
        return False
    root, path = Path(variables.expand(settings.env[_ROOT])), Path(name).expanduser()
    return ".." not in path.parts and (root / path).is_relative_to(root)
