"""An argument parser that reports mistakes as ConfigError, so that they look like rlpipe's other errors."""

import argparse
from typing import NoReturn

from rlpipe.spec.errors import ConfigError

TRUST_HELP = "let the run call whatever code it names, and read the environment variables that it names"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}.\nSee {self.prog} --help.")

    def add_trust_flags(self) -> None:
        """Add --trust and --trust-nothing, which set `trust` to True or False. Without either, it is None."""
        flags = self.add_mutually_exclusive_group()
        flags.add_argument("--trust", action="store_const", const=True, help=TRUST_HELP)
        flags.add_argument(
            "--trust-nothing",
            dest="trust",
            action="store_const",
            const=False,
            help="use only rlpipe's own classes and registered ids, and read no environment variable for the run",
        )
