"""Composes the config with Hydra, and rewrites Hydra's errors as messages for users."""

import contextlib
import copy
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from rlpipe.compat.hydra_names import Read, own_loader
from rlpipe.config.references import with_references
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError, suggest
from rlpipe.spec.variables import hidden, names_in, values_of

CONFIG_PATH = "pkg://rlpipe.conf"
FEW_STEPS = "few_steps"  # the choice of `experiment`
_PATH_KEYS = ("run_dir", "init_from", "work_dir", "data.path", "transport.url")

OmegaConf.register_new_resolver("rlpipe.if_equal", lambda a, b, value: value if a == b else None, replace=True)


class Choices(dict[str, str]):
    """The choice made in each group. It also knows which values are rlpipe's defaults, which a run may adjust."""

    # The keys that the user or a recipe has set. None means all keys. A key from a config group's file lacks the name
    # of its section.
    given: frozenset[str] | None = None

    def is_default(self, key: str) -> bool:
        """False if an override, a file of the user's or a recipe has set the key, even to its default value."""
        return self.given is not None and not any(f".{key}".endswith(f".{name}") for name in self.given)


def compose(
    overrides: Sequence[str],
    config_dir: str | None = None,
    config_name: str | None = None,
    resolve: bool = True,
    files: dict[str, Any] | None = None,
) -> tuple[dict[str, Any], Choices]:
    """The config, and the choice made in each group. Calls that share `files` read each YAML file once.

    Interpolations are resolved, but references to environment variables stay: `spec.variables.resolved` reads them.
    """
    given: set[str] = set()
    with _loading(overrides, make_loader(config_dir, files, given), config_name) as config:
        choices = Choices({str(group): str(choice) for group, choice in config.hydra.runtime.choices.items()})
        choices.given = frozenset(given.union(*map(_keys_in, overrides)))
        with _as_hydras(config):
            with open_dict(config):
                del config["hydra"]
            values: Any = with_references(config) if resolve else OmegaConf.to_container(config)
    return values, choices


@contextlib.contextmanager
def _as_hydras(config: DictConfig) -> Iterator[None]:
    """Let ${hydra:...} read this config. If the caller is a Hydra app, its own config is restored afterwards."""
    hydra = HydraConfig.instance()
    callers = hydra.cfg
    hydra.set_config(config)
    try:
        yield
    finally:
        hydra.cfg = callers


def sweeper_params(overrides: Sequence[str], config_dir: str | None, config_name: str | None) -> list[str]:
    """The overrides that a recipe lists under hydra.sweeper.params."""
    loader = make_loader(config_dir)
    groups = loader.list_groups("")
    choosing = [word for word in overrides if key_of(word) in groups or key_of(word).startswith("hydra.")]
    with _loading(choosing, loader, config_name) as config:
        params: Any = config.hydra.sweeper.params or OmegaConf.create()
        written: Any = OmegaConf.to_container(params)
        variables = values_of([str(OmegaConf.to_container(config))])
        return [f"{key}={_with_variables(str(written[key]), str(value), variables)}" for key, value in params.items()]


def _with_variables(written: str, value: str, variables: dict[str, str]) -> str:
    """A sweep parameter's text, in which references to environment variables stay unresolved.

    The exception is a variable that supplies the values to sweep over, since Hydra must see those.
    """
    if "${" not in written:
        return value
    kept = written if names_in(written) else hidden(value, variables)  # another key may hold the reference
    is_computed = re.match(r"(?!choice\()\w+\(", kept)  # as in range(${oc.env:SEEDS})
    lists_values = any(re.search(r",|^\w+\(", text) for text in values_of([kept]).values())
    return value if is_computed or lists_values else kept


def read_override(text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([quote(text)])[0]
    except HydraException as error:
        raise ConfigError(f"cannot read the override {text}.") from error


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _keys_in(override: str) -> list[str]:
    is_mapping = override.partition("=")[2].startswith("{")
    return _dotted({key_of(override): read_override(override).value() if is_mapping else None})


def is_sweep_setting(override: str) -> bool:
    return key_of(override).partition(".")[0] == "sweep"


def make_loader(
    config_dir: str | None, files: dict[str, Any] | None = None, given: set[str] | None = None
) -> ConfigLoader:
    """Make a private Hydra loader, so that a caller that is itself a Hydra app keeps its global one.

    The loader adds the keys of each file that it reads to `given`, unless that file holds rlpipe's defaults.
    """
    if config_dir is not None and not Path(config_dir).is_dir():
        raise ConfigError(f"--config-dir {config_dir} is not a folder.")
    known = {} if files is None else files

    def read_once(name: str, read: Read) -> Any:
        if name not in known:
            try:
                known[name] = read(name)
            except UnicodeDecodeError as error:
                raise ConfigError(f"the YAML file {name} is not UTF-8.\nSave it as UTF-8.") from error
        if given is not None and known[name] and not _holds_defaults(name, known[name].provider):
            given.update(_dotted(OmegaConf.to_container(known[name].config)))
        return copy.deepcopy(known[name])

    return own_loader(CONFIG_PATH, None if config_dir is None else Path(config_dir).resolve(), read_once)


def _holds_defaults(name: str, provider: str) -> bool:
    """Whether a file holds rlpipe's defaults, which a run may adjust.

    A recipe's values must be used as they are. The exception is `few_steps`, which is meant for any task and budget.
    """
    is_recipe = name.startswith("experiment/") and Path(name).stem != FEW_STEPS
    return provider in ("main", "hydra") and not is_recipe


@contextlib.contextmanager
def _loading(overrides: Sequence[str], loader: ConfigLoader, config_name: str | None) -> Iterator[DictConfig]:
    """Load the config, and reword Hydra's errors. That includes errors in the block, since values resolve lazily."""

    def load(these: list[str]) -> DictConfig:
        return loader.load_configuration(config_name or "config", these, RunMode.RUN, from_shell=False)

    quoted = [quote(override) for override in overrides]
    try:
        config = load(quoted)
        if "experiment" in config:
            raise _no_header()
        yield config
    except MissingConfigException as error:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        options = loader.get_group_options(group, ObjectType.CONFIG)
        raise ConfigError(f"unknown {group or 'config'} {choice}.\n{suggest(choice, options)}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        if "@experiment." in str(error):
            raise _no_header() from error
        unknown = re.match(r"Could not override '([^']+)'", str(error))
        if unknown:
            groups = loader.list_groups("")
            base = load([override for override in quoted if override.partition("=")[0] in groups])
            raise _unknown_key(unknown[1], base) from error
        raise ConfigError(_brief(error)) from error


def quote(override: str) -> str:
    """Quote a value that Hydra's grammar would refuse or change, such as a path with accents or brackets."""
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise ConfigError(f"{override} is not an override.\nWrite KEY=VALUE, such as env=cartpole; --help lists them.")
    if not value or value[0] in "'\"" or value == "null":
        return override
    if key not in _PATH_KEYS:
        try:
            parsed = OverridesParser.create().parse_overrides([override])[0]
        except (OverrideParseException, HydraException):
            if value[0] in "[{":
                return override
        else:
            if parsed.is_sweep_override():
                raise ConfigError(
                    f"{override} gives several values, and a run takes one.\n"
                    "Sweep over them with rlpipe -m, or write a list as [a,b]."
                )
            return override
    escaped = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value)
    return f"{key}='{escaped}'"


def _no_header() -> ConfigError:
    return ConfigError("the experiment's file lacks its header.\nMake its very first line: # @package _global_")


def _unknown_key(key: str, config: DictConfig) -> ConfigError:
    if key.startswith("env.kwargs.") or (
        not key.startswith("algorithm.") and is_in_schema(tuple(key.split(".")), Experiment)
    ):
        return ConfigError(f"{key} is a new key.\nAdd it with a plus: +{key}=VALUE.")
    known = [name for name in _dotted(OmegaConf.to_container(config)) if not name.startswith("hydra")]
    return ConfigError(f"unknown key {key}.\n{suggest(key, known, 'rlpipe --cfg job lists the keys.')}")


def is_in_schema(path: tuple[str, ...], schema: Any) -> bool:
    fields = {field.alias or name: field.annotation for name, field in schema.model_fields.items()}
    if path[0] not in fields or len(path) == 1:
        return path[0] in fields
    if path[0] == "core":  # its keys are the arguments of the user's class
        return True
    kinds = [get_origin(kind) or kind for kind in (fields[path[0]], *get_args(fields[path[0]]))]
    sections = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
    return dict in kinds or any(is_in_schema(path[1:], section) for section in sections)


def _dotted(values: Any, prefix: str = "") -> list[str]:
    if not isinstance(values, dict):
        return []
    return [name for key, value in values.items() for name in (f"{prefix}{key}", *_dotted(value, f"{prefix}{key}."))]


def _brief(error: BaseException) -> str:
    """Shorten one of Hydra's long messages to its first lines and its causes, which say the most."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("See http")]
    if isinstance(error, OverrideParseException):
        return f"cannot read the override {error.override}: {lines[0]}."
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {lines[0]}" if error.full_key else lines[0]
    cause = f": {_brief(error.__cause__)}" if error.__cause__ else ""
    return " ".join(lines[:4]) + cause
