"""Checks the trials that a saved sweep would start, as `store.trust` checks a saved run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlpipe.config.compose import key_of
from rlpipe.spec.errors import ConfigError
from rlpipe.store.trust import Trust, admit, trusts_work_dir
from rlpipe.sweeps.record import Sweep


class SweepCheck:
    """Decides what a saved sweep may import. Create it before any config is composed from the sweep.

    If the sweep's original working directory is not trusted, the sweep uses the current one instead.
    """

    def __init__(self, sweep: Sweep, folder: Path, overrides: Sequence[str], trust: Trust) -> None:
        self._folder, self._work_dir, self._trust = folder, sweep.work_dir, trust
        self._vouched = list(map(key_of, overrides))
        if trusts_work_dir(sweep.work_dir, folder, trust):
            return
        if sweep.config_name or "hydra.searchpath" in sweep.model_dump_json():
            raise ConfigError(
                "the sweep has a primary config or a search path of its own, for which Hydra may import any package.\n"
                "If you trust the sweep's author, pass --trust."
            )
        sweep.config_dir, sweep.work_dir = sweep.recipes, str(Path.cwd())

    def __call__(self, values: dict[str, Any]) -> None:
        """Raise ConfigError if a trial's composed config names code that is not trusted."""
        admit(values | {"work_dir": self._work_dir}, self._folder, self._trust, vouched=self._vouched)
