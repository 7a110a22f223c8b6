"""The `rlpipe` command."""

import importlib
import pkgutil
import signal
import sys
from typing import NoReturn

from rlpipe.api.interrupts import Interrupted
from rlpipe.cli import commands
from rlpipe.spec.console import forgiving_console
from rlpipe.spec.errors import ConfigError, RunError, print_error


def main() -> None:
    try:
        if sys.argv[1:] and sys.argv[1] in {module.name for module in pkgutil.iter_modules(commands.__path__)}:
            importlib.import_module(f"{commands.__name__}.{sys.argv[1]}").main(sys.argv[2:])
        else:
            _hydra_app()
    except ConfigError as error:
        _exit(2, error)
    except RunError as error:
        _exit(1, error)
    except KeyboardInterrupt as interrupt:
        sys.exit(128 + (interrupt.signum if isinstance(interrupt, Interrupted) else signal.SIGINT))


def _hydra_app() -> None:
    import hydra

    from rlpipe.compat.hydra_names import get_args_parser, lenient_headers
    from rlpipe.config.compose import CONFIG_PATH, compose, is_sweep_setting, quote

    # Training takes --trust because `evaluation.opponent` may name a saved run, whose code is then loaded.
    trust = "--trust" in sys.argv or None
    sys.argv[1:] = [word for word in sys.argv[1:] if word != "--trust"]
    args, unknown = get_args_parser().parse_known_intermixed_args()
    if unknown:
        raise ConfigError(f"unknown option {unknown[0]}.\nSettings are written KEY=VALUE; see rlpipe --help.")
    only_shows = args.help or args.hydra_help or args.cfg or args.info
    overrides = args.overrides
    if args.multirun and not args.shell_completion:
        from rlpipe.api import sweep

        if not only_shows:
            sweep.start(overrides, args.config_dir, args.config_name, trust)
            return
        overrides = sweep.expand(overrides, args.config_dir, args.config_name)[0]  # the first trial stands for all
    if not args.shell_completion:
        # Composed here even when Hydra will do it again, since Hydra answers a mistake with exit 1.
        values, choices = compose(overrides, args.config_dir, args.config_name, resolve=not only_shows)
        flags = [word for word in sys.argv[1:] if word not in (*args.overrides, "-m", "--multirun")]
        sys.argv[1:] = [*map(quote, overrides), *flags]
    if only_shows or args.shell_completion:
        with lenient_headers():
            hydra.main(CONFIG_PATH, "config", version_base="1.3")(lambda config: None)()
        return
    if stray := next(filter(is_sweep_setting, overrides), None):
        raise ConfigError(f"{stray} has no effect on a single run.\nAdd -m to sweep.")

    from rlpipe.api.train import prepare_and_run

    prepare_and_run(values, choices, trust=trust)


def _exit(status: int, error: Exception) -> NoReturn:
    with forgiving_console():
        print_error(str(error))
    sys.exit(status)
