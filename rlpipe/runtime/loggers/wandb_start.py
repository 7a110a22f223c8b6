"""Opens a wandb run: online if there is a login and the server answers before the run ends, and offline otherwise."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from rlpipe.compat.wandb_names import release_id, stored_settings
from rlpipe.runtime.loggers.wandb_files import WandbFiles
from rlpipe.runtime.loggers.wandb_login import find_login
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import is_disk_full
from rlpipe.spec.secrets import redacted
from rlpipe.store.history import settings_of

_CONNECT_S = 300.0  # rows are queued while wandb connects, and training continues
_SLOW_S = 30.0
_CONNECT_AT_END_S = 10.0
_UPLOAD_S = 20.0


def mode_of(config: Experiment) -> str:
    """Return wandb's mode. With `auto`, it comes from WANDB_MODE, or from `wandb offline` and `wandb disabled`."""
    if config.logger.mode != "auto":
        return config.logger.mode
    return os.environ.get("WANDB_MODE") or stored_settings().mode


def start(config: Experiment, files: WandbFiles, note: Callable[[str], None], closing: threading.Event) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # otherwise wandb sends error reports, even offline
    import wandb

    if not wandb.env.is_debug():
        # On a full disk, every line that wandb fails to write to debug.log would print a traceback.
        logging.getLogger("wandb").setLevel(logging.CRITICAL)
    if mode_of(config) not in ("offline", "dryrun"):
        try:
            if find_login():
                return _start_online(config, files, note, closing)
            if config.logger.mode == "online":
                note("warning: wandb has no login, and logs offline. Run wandb login, or set WANDB_API_KEY")
        except Exception as error:
            if is_disk_full(error):
                raise
            note(f"warning: wandb could not go online, and logs offline: {brief(error)}")
    return start_offline(config, files)


def start_offline(config: Experiment, files: WandbFiles) -> Any:
    try:
        return _init(config, files, online=False)
    except Exception:
        release_id(files.id)
        raise


def _start_online(config: Experiment, files: WandbFiles, note: Callable[[str], None], closing: threading.Event) -> Any:
    run: Future[Any] = Future()

    def connect() -> None:
        try:
            run.set_result(_init(config, files, online=True))
        except Exception as error:
            run.set_exception(error)

    threading.Thread(target=connect, name="wandb.init", daemon=True).start()
    slow_at: float | None = time.monotonic() + _SLOW_S
    while not closing.is_set() and not wait([run], 0.2).done:
        if slow_at and time.monotonic() > slow_at:
            slow_at = None
            note("wandb: no answer from the server yet; still trying")
    try:
        if not wait([run], _CONNECT_AT_END_S).done:
            raise RuntimeError("the run ended before the server answered")
        return run.result()
    except Exception:
        release_id(files.id)
        raise


def _init(config: Experiment, files: WandbFiles, online: bool) -> Any:
    import wandb

    values = redacted(config.model_dump(mode="json"))
    settings = settings_of(values)
    for section in ("algorithm", "env"):
        values[section] = {"name": settings[section]} | values[section]
    return wandb.init(
        id=files.id,
        resume="allow",  # offline, it makes `wandb sync` append to what the server has
        project=config.logger.project,
        entity=config.logger.entity,
        tags=config.logger.tags,
        name=config.logger.name or Path(config.run_dir).name,
        group=files.group,
        job_type="train",
        dir=config.run_dir,
        config=values,
        allow_val_change=True,  # a resume may change settings
        mode="online" if online else "offline",
        reinit="create_new",  # the caller may have a run of their own open
        settings=wandb.Settings(
            silent=True,
            console="off",
            # Do not upload the command line or the script. They may hold credentials, and only the config is redacted.
            x_disable_meta=True,
            save_code=False,
            root_dir=config.run_dir,
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT") or _CONNECT_S),
            finish_timeout=_UPLOAD_S if online else 0,
            finish_timeout_raises=True,
        ),
    )


def brief(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
