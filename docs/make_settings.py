"""`make docs`: writes settings.md from the schemas, their docstrings' `Attributes:`, and the defaults in conf/."""

import functools
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

from rlpipe.algorithms.base import algorithm_class
from rlpipe.config.compose import compose
from rlpipe.launch.settings import SCHEMAS, Settings
from rlpipe.spec.config import Experiment
from rlpipe.spec.section import ScheduledSection, Section, takes_schedule
from rlpipe.sweeps.config import SweepConfig

PAGE = Path(__file__).with_name("settings.md")
CONF = PAGE.parents[1] / "conf"
HEAD = """# Settings

<!-- Written by `make docs`, from the docstrings of the settings classes and from conf/. -->

This page lists every config key. Set one with `rlpipe KEY=VALUE`, as [Configuration](configuration.md) explains. A key
that the chosen groups' files do not list needs a plus sign, as in `+env.max_restarts=3`. An env step is one decision of
the agent. A key whose type includes "schedule" can [change during a run](configuration.md#schedules).

The defaults are those of `env=gym`. [Other choices](#defaults-that-other-choices-change) change some of them, and
`rlpipe --cfg job ...` prints the values for any command line. Where a table has a column for each algorithm or target,
an empty cell means that this one has no such key."""
FAMILIES = {
    "Ape-X DQN, R2D2 and Agent57": ["apex_dqn", "r2d2", "agent57"],
    "Ape-X DPG and SAC": ["apex_dpg", "sac"],
    "PPO, A2C and IMPALA": ["ppo", "a2c", "impala"],
    "BC and IQL": ["bc", "iql"],
    "RLlib's baselines": ["rllib_dqn", "rllib_sac", "rllib_ppo", "rllib_impala"],
}
SECTIONS = {
    "stop": "Stopping",
    "env": "Environment",
    "data": "Data",
    "network": "Network",
    "fine_tuning": "Fine-tuning",
    "replay": "Replay",
    "evaluation": "Evaluation",
    "checkpoint": "Checkpoints",
    "cluster": "Cluster",
    "transport": "Transport",
    "logger": "Logger",
}
GROUPS = ("env", "cluster", "transport", "sweep")  # a choice in another group sets only what its name says
NOUNS = {"integer": "integer", "number": "number", "string": "text", "boolean": "boolean", "object": "mapping"}
BOUNDS = {
    "≥": ("minimum", "ge"),
    ">": ("exclusiveMinimum", "gt"),
    "≤": ("maximum", "le"),
    "<": ("exclusiveMaximum", "lt"),
}
_FILES: dict[str, Any] = {}  # lets Hydra read each YAML file once


class Key(NamedTuple):
    types: list[str]
    default: str  # the schema's, for a key that conf/ leaves out
    meaning: str


def render() -> str:
    algorithms = [name for names in FAMILIES.values() for name in names]
    if unplaced := set(algorithms) ^ set(_choices("algorithm")):
        raise ValueError(f"FAMILIES and conf/algorithm/ differ in {sorted(unplaced)}")
    keys = keys_of(Experiment) | keys_of(SweepConfig, "sweep.")
    about_algorithms = keys.pop("algorithm").meaning
    if unplaced := {key.partition(".")[0] for key in keys if "." in key} - {*SECTIONS, "sweep"}:
        raise ValueError(f"SECTIONS lacks {sorted(unplaced)}")
    protocol = {key: value for key, value in _values("env=atari").items() if key.startswith("env.protocol.")}
    defaults = {name: key.default for name, key in keys.items()} | _values() | protocol
    choices = [f"{group}={name}" for group in GROUPS for name in _choices(group)]
    for name, key in keys.items():  # `auto` is replaced before the schema sees it
        if "`auto`" not in key.types and "`auto`" in (_values(choice).get(name) for choice in choices):
            key.types.append("`auto`")

    def table(section: str) -> str:
        own = {name: key for name, key in keys.items() if (name.partition(".")[0] if "." in name else "") == section}
        return _key_table({"Default": (own, defaults)})

    parts = {"The run": [table("")], "Algorithms": [about_algorithms, *_algorithms()]}
    for section, title in SECTIONS.items():
        parts[title] = [_summary(Experiment.model_fields[section].annotation), table(section)]
    parts["Sweeps"] = [_summary(SweepConfig), table("sweep")]
    targets = {name: schema for name, schema in SCHEMAS.items() if schema is not Settings}
    columns = {
        f"`{name}`": (keys_of(schema, "launch."), _values(f"cluster={name}")) for name, schema in targets.items()
    }
    parts["Launcher"] = [_summary(Settings), _key_table(columns)]
    parts["Defaults that other choices change"] = list(_changes(algorithms, choices, defaults))
    contents = " · ".join(f"[{title}](#{_anchor(title)})" for title in parts)
    blocks = [block for title, body in parts.items() for block in (f"## {title}", *body)]
    return "\n\n".join([HEAD, contents, *blocks]) + "\n"


def keys_of(schema: type[Section], prefix: str = "", follows_schedules: bool = True) -> dict[str, Key]:
    """Every key of a schema and of the schemas inside it, by its dotted name."""
    meanings, properties, keys = _meanings(schema), schema.model_json_schema()["properties"], {}
    if unknown := meanings.keys() - properties.keys():
        raise ValueError(f"the docstring of {schema.__name__} explains {min(unknown)}, which is no key")
    for attribute, field in schema.model_fields.items():
        name = field.alias or attribute
        kinds = (field.annotation, *get_args(field.annotation))
        if inner := [kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, Section)]:
            keys |= keys_of(inner[0], f"{prefix}{name}.")
            continue
        if not meanings.get(name):
            raise ValueError(f"{prefix}{name} has no meaning; add it to the Attributes of {schema.__name__}")
        types = _types(properties[name])
        if follows_schedules and issubclass(schema, ScheduledSection) and takes_schedule(schema, attribute):
            types.append("schedule")
        default = "none" if field.is_required() else _code(field.get_default(call_default_factory=True))
        keys[prefix + name] = Key(types, default, _linked(meanings[name]))
    return keys


def _meanings(schema: type[Section]) -> dict[str, str]:
    """A subclass may explain an inherited key anew."""
    meanings = {}
    for kind in reversed([kind for kind in schema.__mro__ if issubclass(kind, Section)]):
        body = inspect.cleandoc(kind.__doc__ or "").partition("Attributes:\n")[2]
        for entry in filter(None, re.split(r"\n(?=\S)", textwrap.dedent(body))):
            name, _, meaning = " ".join(entry.split()).partition(": ")
            meanings[name] = meaning
    return meanings


def _summary(schema: Any) -> str:
    return _linked(" ".join(schema.__doc__.partition("\n\n")[0].split()))


def _types(schema: Mapping[str, Any]) -> list[str]:
    """The alternatives that a JSON schema allows, in words."""
    if "anyOf" in schema:
        return [each for member in schema["anyOf"] for each in _types(member)]
    if "enum" in schema or "const" in schema or schema["type"] == "null":
        return [_code(value) for value in schema.get("enum", [schema.get("const")])]
    if schema["type"] == "array":
        return ["list"]
    bounds = {}
    for sign, names in BOUNDS.items():
        for name in filter(schema.__contains__, names):
            bounds[sign in "≥>"] = f"{sign} {schema[name]:.3g}"  # one lower bound and one upper, the later one tighter
    return [f"{NOUNS[schema['type']]} {' and '.join(bounds.values())}".strip()]


def _algorithms() -> Iterator[str]:
    for title, names in FAMILIES.items():
        columns = {}
        for name in names:
            values = _values(f"algorithm={name}")
            kind = algorithm_class({"_target_": values["algorithm._target_"].strip("`")})
            keys = keys_of(kind.settings_type, "algorithm.", follows_schedules=not kind.workers)
            for key in keys:
                if values.get(key) == "`auto`":
                    keys[key].types.append("`auto`")
            columns[f"`{name}`"] = keys, values
        yield f"### {title}"
        yield _key_table(columns)


def _key_table(columns: Mapping[str, tuple[Mapping[str, Key], Mapping[str, str]]]) -> str:
    """Each column has its own keys, and the values that conf/ gives them."""
    rows = []
    for name in dict.fromkeys(name for keys, _ in columns.values() for name in keys):
        owners = {column: keys[name] for column, (keys, _) in columns.items() if name in keys}
        types = dict.fromkeys(each for key in owners.values() for each in key.types)
        meanings: dict[str, list[str]] = {}
        for column, key in owners.items():
            meanings.setdefault(key.meaning, []).append(column)
        labelled = [f"{', '.join(who)}: {text}" for text, who in meanings.items()]
        meaning = "<br>".join(labelled if len(meanings) > 1 else meanings)
        defaults = [values.get(name, keys[name].default) if name in keys else "" for keys, values in columns.values()]
        rows.append([f"`{name}`", ", ".join(types), *defaults, meaning])
    return _table(["Key", "Type", *columns, "Meaning"], rows)


def _changes(algorithms: list[str], choices: list[str], defaults: Mapping[str, str]) -> Iterator[str]:
    def changed(values: Mapping[str, str], before: Mapping[str, str]) -> dict[str, str]:
        return {key: value for key, value in values.items() if before.get(key, value) != value}

    def listed(values: Mapping[str, str]) -> str:
        return ", ".join(f"`{key}={value[1:]}" for key, value in values.items())

    shared = {key: value for key, value in defaults.items() if not key.startswith("algorithm.")}
    columns = {name: own for name in algorithms if (own := changed(_values(f"algorithm={name}"), shared))}
    keys = sorted({key for own in columns.values() for key in own})
    yield "These algorithms change keys outside `algorithm`. An empty cell keeps the default."
    rows = [[f"`{key}`", defaults[key], *(own.get(key, "") for own in columns.values())] for key in keys]
    yield _table(["Key", "Default", *(f"`{name}`" for name in columns)], rows)

    yield "These choices in other groups set the following values. An environment's values win over an algorithm's."
    rows = [[f"`{choice}`", listed(changed(_values(choice), shared))] for choice in choices]
    yield _table(["Choice", "Sets"], [row for row in rows if row[1]])

    yield "Some pairs of an algorithm and an environment have tuned values, which win over both."
    rows = []
    for pair in _choices("tuned"):
        algorithm = max((name for name in algorithms if pair.startswith(f"{name}_")), key=len)
        both = f"algorithm={algorithm}", f"env={pair.removeprefix(f'{algorithm}_')}"
        rows.append([f"`{' '.join(both)}`", listed(changed(_values(*both, tuned=True), _values(*both)))])
    yield _table(["Choices", "Set"], rows)


def _choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


@functools.cache
def _values(*overrides: str, tuned: bool = False) -> dict[str, str]:
    """The composed config, by dotted key. Without `tuned`, conf/tuned/ is left out."""
    env = [] if any(each.startswith("env=") for each in overrides) else ["env=gym"]
    values, _ = compose([*env, *overrides, *([] if tuned else ["~tuned"])], files=_FILES)
    return dict(_flat(values))


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if not isinstance(value, dict) or not value or name == "options":
            yield prefix + name, _code(value)
        else:
            yield from _flat(value, f"{prefix}{name}.")


def _code(value: Any) -> str:
    return f"`{_written(value)}`"


def _written(value: Any) -> str:
    """As on the command line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_written(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:_}" if isinstance(value, int) and value >= 10_000 else str(value)


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [head, *rows]]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _anchor(title: str) -> str:
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def _linked(text: str) -> str:
    return re.sub(r"docs/(([\w/]+\.md)(?:#[\w-]+)?)", r"[\2](\1)", text)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
