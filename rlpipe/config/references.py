"""Resolves a Hydra config, except for its references to environment variables, which stay for `spec.variables`."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlpipe.spec.errors import ConfigError
from rlpipe.spec.variables import REFERENCE, hidden, not_set, reference, references_in, resolved, values_of

_UNKNOWN = object()


def _decode_later(text: Any) -> Any:
    if isinstance(text, str) and REFERENCE.search(text):
        return f"${{oc.decode:{text}}}"
    return OmegaConf.create({"text": text, "decoded": "${oc.decode:${text}}"}).decoded


# These replace `oc.env` and `oc.decode` in our copy of a config. Overriding those two resolvers themselves would affect
# the caller's own configs too.
OmegaConf.register_new_resolver("rlpipe.keep.env", reference, replace=True)
OmegaConf.register_new_resolver("rlpipe.keep.decode", _decode_later, replace=True)


def with_references(config: DictConfig) -> dict[str, Any]:
    """Resolve the config, but keep a reference wherever a value came from a variable, even through interpolations."""
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        if unset := re.search(r"Environment variable '([^']+)' not found", str(error)):
            raise not_set(unset[1], str(error.full_key)) from error
        raise
    written = OmegaConf.to_container(config)
    if "oc.env:" not in str(written):
        return values
    keeping = OmegaConf.create(_with_stand_ins(written))
    OmegaConf.copy_cache(config, keeping)  # so that ${now:...} is the same in both
    return _kept(values, keeping, values_of([str(written)]))


def _with_stand_ins(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_stand_ins(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_stand_ins, value))
    return re.sub(r"\$\{\s*oc\.(env|decode)\s*:", r"${rlpipe.keep.\1:", value) if isinstance(value, str) else value


def _kept(value: Any, kept: Any, variables: Mapping[str, str]) -> Any:
    """Put the references back into a resolved `value`. `kept` is the same node, resolved with the stand-ins."""
    if isinstance(kept, str) and references_in(kept):
        with contextlib.suppress(ConfigError):
            if resolved(kept) == value:
                return kept
    if isinstance(value, dict):
        return {key: _kept(item, _below(kept, key), variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_kept(item, _below(kept, index), variables) for index, item in enumerate(value)]
    # If another resolver computed the value from a variable, we keep its result, but hide the variable's value in it.
    return hidden(value, variables) if isinstance(value, str) and kept != value else value


def _below(node: Any, key: Any) -> Any:
    try:
        return node[key] if OmegaConf.is_config(node) else _UNKNOWN
    except OmegaConfBaseException:  # a resolver that cannot work on a reference
        return _UNKNOWN
