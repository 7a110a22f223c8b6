"""`rlpipe dashboard`: create the wandb workspace."""

import contextlib
import os
import threading
from concurrent.futures import Future

from rlpipe.cli.arguments import Parser
from rlpipe.compat.wandb_names import stored_settings
from rlpipe.runtime.loggers.wandb_login import find_login
from rlpipe.spec.errors import ConfigError, RunError

_PATIENCE_S = 30


def main(argv: list[str]) -> None:
    parser = Parser(prog="rlpipe dashboard", description="Save a wandb workspace with panels for rlpipe's metrics.")
    parser.add_argument("--project", default="rlpipe", help="the wandb project, as in logger.project (default rlpipe)")
    parser.add_argument(
        "--entity", help="the wandb entity, as in logger.entity (default: WANDB_ENTITY, or your account's)"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the workspace as JSON; needs no login")
    args = parser.parse_args(argv)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    if not args.dry_run and not find_login():
        raise ConfigError("creating a workspace needs a wandb API key.\nRun wandb login, or see it with --dry-run.")
    try:
        from rlpipe.report.dashboard import make_workspace
    except ImportError as error:
        raise ConfigError(
            "this needs the wandb-workspaces package, from rlpipe's `dashboard` extra.\n"
            "Run: pip install wandb-workspaces"
        ) from error
    entity = args.entity
    with contextlib.suppress(ValueError):  # a dry run needs no usable settings
        entity = entity or stored_settings().entity  # the entity that a run would log to
    if args.dry_run:
        view = make_workspace(entity or "", args.project)._to_model()  # what `save` sends
        print(view.model_dump_json(by_alias=True, exclude_none=True, indent=2))
        return

    import wandb

    url: Future[str] = Future()

    def save() -> None:
        try:
            url.set_result(make_workspace(entity or wandb.Api().default_entity or "", args.project).save().url)
        except Exception as error:
            url.set_exception(error)

    wandb.setup(wandb.Settings(silent=True))
    threading.Thread(target=save, daemon=True).start()  # in a thread, since wandb retries for a long time
    try:
        print(f"workspace: {url.result(_PATIENCE_S)}")
    except Exception as error:
        cause = str(error).partition("\n")[0] or f"no answer in {_PATIENCE_S} s"
        raise RunError(
            f"wandb did not save the workspace: {cause}\n"
            f"Check the connection and your key, and that a run has been logged to the project {args.project}."
        ) from error
