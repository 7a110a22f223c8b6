"""Hydra's private config loader and argument parser.

We cannot use the public ones. `hydra.compose` needs Hydra's one global instance, which is already taken if the caller
is a Hydra app. `hydra.main` reports a user's mistake with a traceback and exit status 1.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra._internal.utils import get_args_parser as get_args_parser
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf._utils import get_yaml_loader as get_yaml_loader  # `OmegaConf.load` refuses text with a stray "${"

Read = Callable[[str], ConfigResult | None]


def own_loader(path: str, folder: Path | None, read: Callable[[str, Read], ConfigResult | None]) -> ConfigLoader:
    """A Hydra config loader that searches `path` and `folder`.

    It loads each file by calling `read` with the file's name and Hydra's own reading function.
    """
    setup_globals()
    Plugins.instance()
    search_path = create_config_search_path(path)
    if folder:
        search_path.prepend("command-line", f"file://{folder}", SearchPathQuery("schema"))

    class Repository(ConfigRepository):  # `read` is in a closure, since Hydra deep-copies its repository
        def load_config(self, config_path: str) -> ConfigResult | None:
            with lenient_headers():
                return read(config_path, super().load_config)

    loader = ConfigLoaderImpl(search_path)
    loader.repository = Repository(search_path)
    return loader


@contextlib.contextmanager
def lenient_headers() -> Iterator[None]:
    """Let Hydra find a `# @package` line after a byte order mark, a comment or `---`, where it would miss it."""
    read = ConfigSource._get_header_dict

    def read_leniently(text: str) -> dict[str, str | None]:
        lines = (line.strip() for line in text.lstrip("\ufeff").splitlines())
        opening = itertools.takewhile(lambda line: line in ("", "---") or line.startswith("#"), lines)
        return read("\n".join(line for line in opening if re.match(r"#\s*@package\b", line)))

    ConfigSource._get_header_dict = staticmethod(read_leniently)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        ConfigSource._get_header_dict = staticmethod(read)  # type: ignore[method-assign]
