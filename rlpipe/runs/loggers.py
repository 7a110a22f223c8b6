"""Copies of the metrics for wandb and TensorBoard, both against env steps."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from rlpipe.core import metrics
from rlpipe.core.config import Experiment
from rlpipe.core.errors import describe
from rlpipe.core.metrics import Row


class Logger(Protocol):
    note: str

    def log(self, values: dict[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class Loggers:
    """Works on a thread of its own, so that training never waits for a logger, nor ends with one."""

    def __init__(self, config: Experiment) -> None:
        self.notes: list[str] = []  # for the user: where the wandb run is, and what failed
        self._loggers: list[Logger] = []
        self._thread = ThreadPoolExecutor(1, "loggers")
        if config.logger.wandb and config.logger.mode != "disabled":
            self._thread.submit(self._open, _Wandb, config)
        if config.logger.tensorboard:
            self._thread.submit(self._open, _TensorBoard, config)

    def log(self, row: Row) -> None:
        values = {name: value for name, value in row.items() if value is not None}
        self._thread.submit(self._each, lambda logger: logger.log(values))

    def close(self, failed: bool) -> None:
        self._thread.submit(self._each, lambda logger: logger.close(failed))
        self._thread.shutdown()

    def _open(self, kind: Callable[[Experiment], Logger], config: Experiment) -> None:
        try:
            self._loggers.append(logger := kind(config))
        except Exception as error:
            self._note_failure(error)
        else:
            self.notes += [logger.note] if logger.note else []

    def _each(self, action: Callable[[Logger], None]) -> None:
        for logger in list(self._loggers):
            try:
                action(logger)
            except Exception as error:
                self._loggers.remove(logger)
                self._note_failure(error)

    def _note_failure(self, error: Exception) -> None:
        self.notes.append(f"warning: a logger failed with {describe(error)}; metrics.jsonl is complete")


class _TensorBoard:
    note = ""

    def __init__(self, config: Experiment) -> None:
        from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(str(Path(config.run_dir) / "tensorboard"), flush_secs=10)

    def log(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            if name != metrics.TIMESTAMP:
                self._writer.add_scalar(name, value, int(values[metrics.SAMPLED]))

    def close(self, failed: bool) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, config: Experiment) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or wandb reports to its makers, even offline
        import wandb

        mode: str = config.logger.mode
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE") or ("online" if has_wandb_key() else "offline")
        problem = ""
        try:
            self._run = _start_wandb(config, mode)
        except wandb.Error as error:
            if mode != "online":
                raise
            problem = f" (going online failed: {str(error).splitlines()[0]})"
            self._run = _start_wandb(config, "offline")
        self._run.define_metric(metrics.SAMPLED)
        self._run.define_metric("*", step_metric=metrics.SAMPLED)
        if self._run.offline:
            self.note = f"wandb: offline{problem}; upload it with: wandb sync '{Path(self._run.dir).parent}'"
        else:
            self.note = f"wandb: {self._run.url}"

    def log(self, values: dict[str, float]) -> None:
        self._run.log(values)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _start_wandb(config: Experiment, mode: Any) -> Any:
    import wandb

    return wandb.init(
        project=config.logger.project,
        entity=config.logger.entity,
        tags=config.logger.tags,
        name=Path(config.run_dir).name,
        dir=config.run_dir,
        config=config.model_dump(mode="json"),
        mode=mode,
        reinit="create_new",  # the caller may have a run of their own open
        settings=wandb.Settings(silent=True, console="off", init_timeout=20, root_dir=config.run_dir),
    )


def has_wandb_key() -> bool:
    """Looks where wandb does, without the request that `wandb.login` would make."""
    from requests.utils import get_netrc_auth

    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    import wandb

    return get_netrc_auth(os.environ.get("WANDB_BASE_URL") or wandb.Settings().base_url) is not None
