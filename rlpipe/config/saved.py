"""Reads a run's config.yaml, which the user may have edited."""

import contextlib
from pathlib import Path
from typing import Any, get_origin

import yaml

from rlpipe.compat.hydra_names import get_yaml_loader
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.section import Section
from rlpipe.store.checkpoints import Checkpoint
from rlpipe.store.migration import config_file_from_format_1


def read_config(folder: Path, run_dir: str, state: Checkpoint | None) -> dict[str, Any]:
    """Read config.yaml with Hydra's YAML rules. `state` is the run's newest full checkpoint, if it has one."""
    name = f"{run_dir.rstrip('/')}/config.yaml"
    try:
        with (folder / "config.yaml").open("rb") as file:
            values = yaml.load(file, get_yaml_loader())
    except OSError as error:
        raise ConfigError(f"{run_dir} holds no run.\nName a run's folder, the one with config.yaml in it.") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{name} is not valid YAML: {' '.join(str(error).split())}.\nCorrect it.") from error
    for key, field in Experiment.model_fields.items():
        kind: Any = get_origin(field.annotation) or field.annotation
        is_section = isinstance(kind, type) and issubclass(kind, dict | Section)
        if field.is_required() and not (isinstance(values, dict) and key in values):
            raise ConfigError(f"{name} lacks the key {key}.\nPut it back.")
        if is_section and not isinstance(values.get(key, {}), dict):
            raise ConfigError(f"{key} in {name} is not a mapping of settings.\nCheck the indentation below it.")
    if state and state.saved_format == 1:
        config_file_from_format_1(values, state.config)
    return _keeping_text(values, state.config if state else {})


def _keeping_text(value: Any, before: Any) -> Any:
    """Restore text that Hydra's rules have read as a number, such as the unquoted name 12e45.

    `before` is the same value in the checkpoint's config, which shows whether it was text.
    """
    if isinstance(value, dict) and isinstance(before, dict):
        return {key: _keeping_text(each, before.get(key)) for key, each in value.items()}
    if isinstance(value, list) and isinstance(before, list) and len(value) == len(before):
        return list(map(_keeping_text, value, before))
    with contextlib.suppress(ValueError):
        if isinstance(value, float) and isinstance(before, str) and float(before) == value:
            return before
    return value
