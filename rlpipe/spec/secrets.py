"""Removes the credentials that are written in a config before it is shared through wandb, reports or exports."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rlpipe.spec.variables import REFERENCE, reference

PLACEHOLDER = "<redacted>"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CREDENTIAL = re.compile(
    r"(^|_)(\w*password|\w*passwd|pass_?phrase|pwd|secrets?|credentials?|creds|auth|authorization|bearer|cookies?|dsn"
    r"|connection_string|(api|access|auth|refresh|session)?token"
    r"|(api|access|account|app|auth|client|encryption|licen[cs]e|master|private|secret|signing|ssh|subscription)_?keys?)"
    r"(_(id|value|string|header|json))?$"
)
_URL_PASSWORD = re.compile(r"(?P<before>://[^/:@\s]*:)(?P<secret>[^/\s]+)(?=@)")
_URL_PARAMETER = re.compile(r"(?P<before>[?&;](?P<name>[\w-]+)=)(?P<secret>[^&;#\s'}]+)")
_MARK = "\0"
_SHORTEST_TRACED = 8  # we look for copies of a credential only if it is this long; others could match by chance


def names_credential(key: Any) -> bool:
    """Whether a key names a credential, like `api_token` or `X-Api-Key`, and unlike `max_tokens` or `sort_key`."""
    return bool(_CREDENTIAL.search("_".join(_WORDS.findall(str(key))).lower()))


def redacted(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with a placeholder for each text under a key that names a credential, and for passwords in URLs.

    Keys may be nested or dotted. A reference to an environment variable is no secret, so it stays.
    """
    literals = {text for text in _literals(config, False) if len(text) >= _SHORTEST_TRACED}
    return _redacted(config, False, sorted(literals, key=len, reverse=True))


def without_password(url: str) -> str:
    """A URL without the password that is written out in it. It keeps its references to environment variables."""
    return _between_references(url, lambda text: _URL_PASSWORD.sub(lambda match: _hide(match, ""), text))


def _literals(value: Any, is_credential: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _literals(item, names_credential(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _literals(item, False)
    elif is_credential and isinstance(value, str) and not REFERENCE.search(value):
        yield value


def _redacted(value: Any, is_credential: bool, literals: list[str]) -> Any:
    """`literals` are credentials that an interpolation may have copied under other keys."""
    if isinstance(value, Mapping):
        return {key: _redacted(item, is_credential or names_credential(key), literals) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item, is_credential, literals) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if is_credential:  # a reference's default and the text around the reference may be secret too
        bare = REFERENCE.sub(lambda match: match[0] if match["default"] == "null" else reference(match["name"]), value)
        return _between_references(bare, lambda text: re.sub(f"[^{_MARK}]+", PLACEHOLDER, text))
    cleaned = _between_references(value, lambda text: _without_credentials(text, literals))
    cleaned = REFERENCE.sub(lambda match: _without_credentials(match[0], literals), cleaned)
    return value if cleaned == value else cleaned


def _without_credentials(text: str, literals: list[str]) -> str:
    for literal in literals:
        text = re.sub(rf"(?<!\w){re.escape(literal)}(?!\w)", PLACEHOLDER, text)
    return _URL_PARAMETER.sub(_hide, _URL_PASSWORD.sub(_hide, text)) if "://" in text else text


def _between_references(text: str, change: Callable[[str], str]) -> str:
    """Apply `change` to a text, but leave its references to environment variables as they are.

    Each reference is replaced by `_MARK` while `change` runs, so `change` must keep those marks.
    """
    references = (match[0] for match in REFERENCE.finditer(text))
    return re.sub(_MARK, lambda mark: next(references, ""), change(REFERENCE.sub(_MARK, text)))


def _hide(match: re.Match[str], placeholder: str = PLACEHOLDER) -> str:
    name = match.groupdict().get("name")
    is_secret = name is None or names_credential(name) or name.lower().endswith(("key", "sig", "signature"))
    return match["before"] + placeholder if is_secret and _MARK not in match["secret"] else match[0]
