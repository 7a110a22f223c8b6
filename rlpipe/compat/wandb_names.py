"""What wandb offers no public way to do."""

from typing import Any


def last_step(run: Any) -> int:
    """Of a resumed run's history, or -1. `run.step` starts at 0 even then."""
    return run.summary.get("_step", -1) if run.resumed else -1


def release_id(run_id: str) -> None:
    """A `wandb.init` that failed still holds its id, and there is no run to finish."""
    import wandb

    wandb.setup().ensure_service().inform_finish(run_id)
