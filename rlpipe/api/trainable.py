"""A run as a trial of the user's own Ray Tune experiment."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

from ray import tune

from rlpipe.api.console import pass_on
from rlpipe.compat.ray_names import experiment_name
from rlpipe.config.from_python import compose_from_python
from rlpipe.config.mapping import Entry, read_entries
from rlpipe.config.preflight import prepare
from rlpipe.config.resume import resumed_job
from rlpipe.runtime.ray.tune import JobTrainable, bundles, shortfall
from rlpipe.spec.errors import ConfigError, RunError, warn
from rlpipe.spec.job import Job
from rlpipe.spec.objects import put
from rlpipe.spec.targets import Given, targets_in
from rlpipe.store import remote
from rlpipe.store.claims import claimed

_POINTER = "run_dir.txt"


class Trainable(JobTrainable):
    """A trainable for `ray.tune.Tuner`. Its `param_space` holds overrides: {"env": "cartpole", "algorithm.lr": ...}."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        # Tune calls this in the caller's process, so the caller sees the error and its advice if the config is wrong.
        job = _new_job(config, None)
        if not job.config.cluster.address and (lack := shortfall(job)):  # Tune would wait for ever
            raise ConfigError(f"{lack}\nStart Ray with more, or use cluster=existing to wait for nodes.")
        return bundles(job)

    def make_job(self, config: dict[str, Any]) -> Job:
        os.chdir(os.environ.get("TUNE_ORIG_WORKING_DIR", "."))  # Tune has moved us to a temporary folder
        parent = config.get("run_dir") or f"outputs/{experiment_name(self)}"
        run_dir = f"{str(parent).rstrip('/')}/{self.trial_id}"
        if remote.exists(os.path.expanduser(f"{run_dir}/config.yaml")):  # noqa: PTH111  # it may be a URL
            code = list(filter(_holds_code, read_entries(config, lenient=True)))
            # The run is trusted because this trial wrote it, although perhaps on another node.
            job = resumed_job(run_dir, [], code, trust=True)
        else:
            job = _new_job(config, run_dir)
        self._claim = contextlib.ExitStack()
        self._folder, self._run_dir = self._claim.enter_context(claimed(job)), job.storage
        return job

    def step(self) -> dict[str, Any]:
        report = self._trial.step()
        pass_on(report.printed)
        summary = self._folder.summary() if report.done else None
        if summary and summary["status"] == "failed":
            raise RunError(f"{summary['reason']}\nThe traceback is in {self._folder.error_file}")
        # Tune's schedulers refuse a metric that is missing or None, but they ignore NaN.
        row = {name: math.nan if value is None else value for name, value in report.row.items()}
        return {**row, "run_dir": self._run_dir, "done": report.done}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Save only the run folder's path. The run writes its own checkpoints, including one when Tune stops it."""
        Path(checkpoint_dir, _POINTER).write_text(self._run_dir, encoding="utf-8")

    def load_checkpoint(self, checkpoint: Any) -> None:
        if Path(checkpoint, _POINTER).read_text(encoding="utf-8") != self._run_dir:
            raise ConfigError(
                "a trial cannot take over another's state, as PBT asks.\nUse rlpipe -m sweep=pbt, or ASHA."
            )

    def cleanup(self) -> None:
        with self._claim:
            super().cleanup()


def _new_job(config: dict[str, Any], run_dir: str | None) -> Job:
    return prepare(*compose_from_python({**config, "run_dir": run_dir}, {}, for_tune=True), warn, alone=False)


def _holds_code(entry: Entry) -> bool:
    """Whether the entry holds an object of which config.yaml saves only the name, so a resume must pass it again."""
    values: dict[str, Any] = {}
    put(values, entry.path, entry.value)
    return any(isinstance(target, Given) for _, target in targets_in(values))
