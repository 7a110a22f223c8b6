"""An argument parser whose mistakes read like every other."""

import argparse
from typing import NoReturn

from rlpipe.core.errors import ConfigError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}.\nSee {self.prog} --help.")
