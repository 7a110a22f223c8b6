"""Hides the credentials that are written out in runs' configs, wherever a report would show them."""

import re
from collections.abc import Mapping
from typing import Any

from rlpipe.spec.secrets import PLACEHOLDER, names_credential, redacted

_SHORTEST_SEARCHED = 6  # a shorter credential is not searched for, since it may occur in other text by chance
_NAMED_VALUE = re.compile(r"(?P<key>[\w.+-]+)=(?P<value>[^,/]+)")  # a key=value pair in a trial's name


def numbered_placeholder(index: int) -> str:
    return f"{PLACEHOLDER[:-1]} {index + 1}{PLACEHOLDER[-1]}"


class Credentials:
    """Replaces credentials by numbered placeholders, so that runs that differ only in a credential stay distinct."""

    def __init__(self) -> None:
        self._shown: dict[str, str] = {}

    def hide_in_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return dict(self._numbered(config, redacted(config)))

    def hide_in_setting(self, key: str, value: Any) -> Any:
        """Hide the value of a dotted key if any part of the key names a credential."""
        name = next(filter(names_credential, key.split(".")), key)
        return self.hide_in_config({name: value})[name]

    def hide_in_text(self, text: str) -> str:
        """Hide the credentials of the configs seen so far in free text, such as a run's name or why it failed."""
        for written in sorted(self._shown, key=len, reverse=True):
            if len(written) >= _SHORTEST_SEARCHED:
                for form in (written, re.sub(r"[^\w.=+-]+", "_", written.strip("[]"))):  # as is, and in a folder's name
                    text = text.replace(form, self._shown[written])
        return _NAMED_VALUE.sub(_hide_value, str(redacted({"text": text})["text"]))

    def _numbered(self, written: Any, hidden: Any) -> Any:
        if isinstance(hidden, Mapping):
            return {key: self._numbered(written[key], item) for key, item in hidden.items()}
        if isinstance(hidden, list):
            return [self._numbered(*pair) for pair in zip(written, hidden, strict=True)]
        if not isinstance(hidden, str) or hidden == written:
            return hidden
        return self._shown.setdefault(written, hidden.replace(PLACEHOLDER, numbered_placeholder(len(self._shown))))


def _hide_value(match: re.Match[str]) -> str:
    """Hide a key=value pair's value if its key names a credential.

    Earlier releases put credentials into trials' folder names, and may have truncated them, so a search can miss them.
    """
    is_safe = PLACEHOLDER[1:-1] in match["value"] or match["value"].lstrip("_").startswith("oc.env_")
    return match[0] if is_safe or not names_credential(match["key"]) else f"{match['key']}={PLACEHOLDER}"
