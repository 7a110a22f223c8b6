"""What wandb offers no public way to do."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def stored_settings() -> Any:
    """From wandb's files and variables. `wandb.setup()` would start a process, and keep the first answer for good."""
    import wandb

    folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    settings = wandb.Settings(settings_system=str(folder / "settings"))
    with _silence():
        settings.update_from_system_settings()
        settings.update_from_env_vars(dict(os.environ))
    return settings


def stored_key(settings: Any) -> str | None:
    """The API key for the server of `settings`, in wandb's order. `wandb.login` would print, and write settings."""
    from wandb.sdk.lib import wbauth

    with _silence():
        key = os.environ.get("WANDB_API_KEY") or wbauth.read_netrc_auth(host=settings.base_url) or settings.api_key
    return wbauth.AuthApiKey(host=settings.base_url, api_key=key).api_key if key else None  # checks its form


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    from wandb.errors import term

    before, term._silent = term._silent, True
    try:
        yield
    finally:
        term._silent = before


def last_step(run: Any) -> int:
    """Of a resumed run's history, or -1. `run.step` starts at 0 even then."""
    return run.summary.get("_step", -1) if run.resumed else -1


def release_id(run_id: str) -> None:
    """A `wandb.init` that failed still holds its id, and there is no run to finish."""
    import wandb

    wandb.setup().ensure_service().inform_finish(run_id)
