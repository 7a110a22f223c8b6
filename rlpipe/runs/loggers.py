"""Copies of the metrics for wandb and TensorBoard, both against env steps."""

import os
from pathlib import Path
from typing import Any, Protocol

from rlpipe.core import metrics
from rlpipe.core.config import Experiment
from rlpipe.core.metrics import Row


class Logger(Protocol):
    def log(self, values: dict[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class Loggers:
    def __init__(self, config: Experiment) -> None:
        self._loggers: list[Logger] = []
        self.note: str | None = None  # where the user finds the wandb run
        if config.logger.tensorboard:
            self._loggers.append(_TensorBoard(config))
        if config.logger.wandb and config.logger.mode != "disabled":
            wandb = _Wandb(config)
            self.note = wandb.note
            self._loggers.append(wandb)

    def log(self, row: Row) -> None:
        for logger in self._loggers:
            logger.log({name: value for name, value in row.items() if value is not None})

    def close(self, failed: bool) -> None:
        while self._loggers:
            self._loggers.pop().close(failed)


class _TensorBoard:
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
            self.note = f"offline{problem}; upload it with: wandb sync '{Path(self._run.dir).parent}'"
        else:
            self.note = self._run.url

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
