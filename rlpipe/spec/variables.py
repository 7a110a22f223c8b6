"""References to environment variables in a config, such as `${oc.env:NAME}`.

Every saved file keeps the references, and their values are filled in only in memory. They use Hydra's syntax, but this
module resolves them, so that a saved config cannot call any of Hydra's other resolvers.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import yaml

from rlpipe.spec.errors import ConfigError, RunError

Path = tuple[Any, ...]  # keys and list indices, from the top of a config

REFERENCE = re.compile(
    r"""\$\{oc\.env:\s*(?P<name>[\w.-]+)\s*"""
    r"""(?:,\s*(?P<default>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?:\$\{oc\.env:\w+\}|[^{}'"])*?)\s*)?\}""",
    re.DOTALL,
)
_DECODED = re.compile(r"\$\{oc\.decode:\s*(?P<text>.*)\}", re.DOTALL)
_NAME = re.compile(r"\$\{oc\.env:\s*([\w.-]+)")
_SHORTEST_HIDDEN = 6  # a shorter value, such as a seed, would match unrelated parts of a message


def reference(name: str, *default: Any) -> str:
    """The text that refers to a variable, which may have one default."""
    if not default:
        return f"${{oc.env:{name}}}"
    text = "null" if default[0] is None else str(default[0])
    if default[0] is not None and (text == "null" or not re.fullmatch(r"[\w./-]+|\$\{oc\.env:\w+\}", text)):
        text = "'" + re.sub(r"(['\\])", r"\\\1", text) + "'"
    return f"${{oc.env:{name},{text}}}"


def references_in(value: Any, path: Path = ()) -> dict[Path, str]:
    """Each text in a config that holds a reference, by its path."""
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {place: text for key, item in items for place, text in references_in(item, (*path, key)).items()}
    return {path: value} if isinstance(value, str) and REFERENCE.search(value) else {}


def names_in(text: str) -> list[str]:
    """The variables that a text refers to, including those in defaults."""
    return _NAME.findall(text)


def values_of(texts: Collection[str]) -> dict[str, str]:
    """The variables that these texts refer to and that are set, by name."""
    return {name: os.environ[name] for text in texts for name in names_in(text) if name in os.environ}


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def is_under(path: Path, keys: Collection[str]) -> bool:
    """Whether the path is one of the dotted `keys`, or lies below one."""
    return any(f"{dotted(path)}.".startswith(f"{key}.") for key in keys)


def resolved(value: Any, only: Collection[str] | None = None, path: Path = ()) -> Any:
    """A copy of a config with each reference replaced by its variable's value.

    If `only` is given, just the references under those dotted keys are replaced. A variable that is not set and has no
    default raises ConfigError.
    """
    if isinstance(value, dict):
        return {key: resolved(item, only, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [resolved(item, only, (*path, index)) for index, item in enumerate(value)]
    if not (isinstance(value, str) and REFERENCE.search(value) and (only is None or is_under(path, only))):
        return value
    if decoded := _DECODED.fullmatch(value):
        return _decode(_fill(_unquoted(decoded["text"]), path))
    return _fill(value, path)


def not_set(name: str, key: str) -> ConfigError:
    return ConfigError(
        f"{key} needs the environment variable {name}, which is not set.\nSet it first: export {name}=VALUE"
    )


def _fill(text: str, path: Path) -> str | None:
    def value_of(match: re.Match[str]) -> str | None:
        if match["name"] in os.environ:
            return os.environ[match["name"]]
        if match["default"] is None:
            raise not_set(match["name"], dotted(path))
        return None if match["default"] == "null" else _fill(_unquoted(match["default"]), path)

    whole = REFERENCE.fullmatch(text)
    return value_of(whole) if whole else REFERENCE.sub(lambda match: str(value_of(match)), text)


def _unquoted(text: str) -> str:
    return re.sub(r"""\\(['"\\])""", r"\1", text[1:-1]) if text.startswith(("'", '"')) else text


def _decode(text: str | None) -> Any:
    """Read a number, a boolean, a list or a mapping from a text."""
    if text is None:
        return None
    for read in (int, float, yaml.safe_load):
        with contextlib.suppress(ValueError, yaml.YAMLError):
            return read(text)
    return text


def hidden(text: str, values: Mapping[str, str]) -> str:
    """Replace the values of these variables in a message by references to them, so that it reveals no secret."""
    names = {value: name for name, value in values.items() if len(value) >= _SHORTEST_HIDDEN}
    names |= {repr(value)[1:-1]: name for value, name in names.items()}
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(pattern, lambda match: reference(names[match[0]]), text) if names else text


@contextlib.contextmanager
def hiding(values: Mapping[str, str]) -> Iterator[None]:
    """Keep the values of these variables out of our errors, which may quote a setting or an environment's error."""
    try:
        yield
    except (ConfigError, RunError) as error:
        if (message := hidden(str(error), values)) != str(error):
            raise type(error)(message) from None  # the original error would show the value
        raise
