"""Keeps credentials that are written out in a config away from whatever is shared: wandb, reports and exports."""

import re
from collections.abc import Mapping
from typing import Any

PLACEHOLDER = "<redacted>"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CREDENTIAL = re.compile(
    r"(^|_)(\w*password|\w*passwd|pass_?phrase|pwd|secrets?|credentials?|creds|auth|authorization|bearer|cookies?|dsn"
    r"|connection_string|(api|access|auth|refresh|session)?token"
    r"|(api|access|account|app|auth|client|encryption|licen[cs]e|master|private|secret|signing|ssh|subscription)_?keys?)"
    r"(_(id|value|string|header|json))?$"
)
_URL_PASSWORD = re.compile(r"(?P<before>://[^/:@\s]*:)(?P<secret>[^/\s]+)(?=@)")
_URL_PARAMETER = re.compile(r"(?P<before>[?&;](?P<name>[\w-]+)=)(?P<secret>[^&;#\s]+)")
_REFERENCE = re.compile(r"\$\{oc\.(env|decode):.*\}")


def names_credential(key: Any) -> bool:
    """Whether a key reads as `api_token`, `dbPassword` or `X-Api-Key` do. `max_tokens` and `sort_key` do not."""
    return bool(_CREDENTIAL.search("_".join(_WORDS.findall(str(key))).lower()))


def redacted(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with a placeholder for each text under a key that names a credential, and for passwords in URLs.

    Keys may be nested or dotted. A reference to an environment variable is no secret, so it stays.
    """
    return _redacted(config, False)


def _redacted(value: Any, is_credential: bool) -> Any:
    if isinstance(value, Mapping):
        return {key: _redacted(item, is_credential or names_credential(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item, is_credential) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if is_credential and not _REFERENCE.search(value):
        return PLACEHOLDER
    cleaned = _URL_PARAMETER.sub(_hide, _URL_PASSWORD.sub(_hide, value)) if "://" in value else value
    return value if cleaned == value else cleaned


def _hide(match: re.Match[str]) -> str:
    name = match.groupdict().get("name")
    is_secret = name is None or names_credential(name) or name.lower().endswith(("key", "sig", "signature"))
    return match["before"] + PLACEHOLDER if is_secret and not _REFERENCE.search(match["secret"]) else match[0]
