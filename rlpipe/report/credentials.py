"""Takes the credentials that are written out in runs' configs out of all that a report shows of them."""

import re
from collections.abc import Mapping
from typing import Any

from rlpipe.spec.secrets import PLACEHOLDER, names_credential, redacted

_SHORTEST_SEARCHED = 6  # a shorter text may occur in a name or a message by chance
_NAMED_VALUE = re.compile(r"(?P<key>[\w.+-]+)=(?P<value>[^,/]+)")  # in the name of a sweep's trial


def numbered_placeholder(index: int) -> str:
    return f"{PLACEHOLDER[:-1]} {index + 1}{PLACEHOLDER[-1]}"


class Credentials:
    """Each different credential gets a number, so that runs which differ in one stay apart."""

    def __init__(self) -> None:
        self._shown: dict[str, str] = {}

    def hide_in_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return dict(self._numbered(config, redacted(config)))

    def hide_in_setting(self, key: str, value: Any) -> Any:
        """The value of a dotted key, any part of which may name a credential."""
        name = next(filter(names_credential, key.split(".")), key)
        return self.hide_in_config({name: value})[name]

    def hide_in_text(self, text: str) -> str:
        """A run's name or its reason for failing. It finds the credentials of the configs seen so far."""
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
    """Earlier releases named a trial's folder after its credential, and cut a long name short."""
    is_safe = PLACEHOLDER[1:-1] in match["value"] or match["value"].lstrip("_").startswith("oc.env_")
    return match[0] if is_safe or not names_credential(match["key"]) else f"{match['key']}={PLACEHOLDER}"
