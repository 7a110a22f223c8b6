"""The files that track a wandb run across resumes: wandb.json, and one folder in wandb/ for each attempt."""

import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path

import safetensors.numpy
from safetensors import safe_open

from rlpipe.compat.wandb_names import last_logged
from rlpipe.spec import metrics
from rlpipe.spec.config import Experiment
from rlpipe.spec.plain import from_plain, to_plain
from rlpipe.spec.secrets import redacted
from rlpipe.store.files import write_json
from rlpipe.store.history import settings_of

_LONGEST_GROUP = 128  # wandb refuses longer group names


class WandbFiles:
    def __init__(self, config: Experiment) -> None:
        self._path, self._lives = Path(config.run_dir, "wandb.json"), Path(config.run_dir, "wandb")
        if not self._path.exists():
            settings = settings_of(redacted(config.model_dump(mode="json")))
            group = f"{settings['algorithm']}-{settings['env']}-{_digest(json.dumps(settings, sort_keys=True))}"
            write_json(self._path, {"id": secrets.token_hex(6), "group": group})
        self._kept = json.loads(self._path.read_bytes())
        self.id: str = self._kept["id"]
        group = config.logger.group or self._kept["group"]
        self.group = group if len(group) <= _LONGEST_GROUP else f"{group[: _LONGEST_GROUP - 7]}-{_digest(group)}"

    def offline_folders(self) -> list[Path]:
        return sorted(path.parent for path in self._lives.glob(f"offline-run-*/run-{self.id}.wandb"))

    def mend(self) -> None:
        """Repair the offline logs, because `wandb sync` cannot get past a damaged one.

        A folder whose log has no rows is deleted. A partial last record, left by a kill or a full disk, is cut off.
        """
        for folder in self.offline_folders():
            path = folder / f"run-{self.id}.wandb"
            timestamp, end = last_logged(path, metrics.TIMESTAMP)
            if timestamp is None:
                shutil.rmtree(folder, ignore_errors=True)
            elif end < path.stat().st_size:
                os.truncate(path, end)

    def logged_until(self) -> float:
        """The timestamp of the last row that wandb has written here, or -1."""
        found = [last_logged(path, metrics.TIMESTAMP)[0] for path in self._lives.glob(f"*run-*-*/run-{self.id}.wandb")]
        return max([self._kept.get("logged_until", -1), *filter(None, found)])

    def remember(self, logged_until: float) -> None:
        """Store the last logged timestamp in wandb.json, so that it survives if `wandb clean` removes the folders."""
        write_json(self._path, self._kept | {"logged_until": logged_until})


def copy_for_sharing(checkpoint: Path, copy: Path) -> None:
    """Copy a checkpoint without the credentials that are written out in its config."""
    with safe_open(checkpoint, "numpy") as file:
        header = file.metadata()
    if (shared := redacted(config := json.loads(header["config"]))) == config:
        shutil.copyfile(checkpoint, copy)
        return
    header["config"] = json.dumps(shared)
    if "typed_config" in header:
        header["typed_config"] = json.dumps(to_plain(redacted(from_plain(json.loads(header["typed_config"])))))
    copy.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(checkpoint), header))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]
