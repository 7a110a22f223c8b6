"""The pydantic models that hold settings, the types of their values, and the wording of their errors."""

from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Self, TypeVar, Union, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    WrapValidator,
    model_serializer,
    model_validator,
)

from rlpipe.spec.errors import ConfigError, suggest
from rlpipe.spec.schedule import FORM, Schedule
from rlpipe.spec.targets import Given
from rlpipe.spec.variables import resolved


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_bool)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_bool)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_bool)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_bool)]
Target = Annotated[str, WrapValidator(lambda value, check: value if isinstance(value, Given) else check(value))]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        ser_json_inf_nan="constants",
        serialize_by_alias=True,
    )


class ScheduledSection(Section):
    """A section in which each float setting may be given as a schedule.

    The setting's attribute is still a number, namely the schedule's largest value. `values_at` gives the values at a
    particular step.
    """

    _fixed: ClassVar[tuple[str, ...]] = ()  # floats that cannot have a schedule, because a run reads them only once
    _schedules: dict[str, Schedule] = PrivateAttr(default_factory=dict)

    def values_at(self, env_steps: int) -> dict[str, float]:
        """The value at this step of each setting that has a schedule."""
        return {name: schedule.at(env_steps) for name, schedule in self._schedules.items()}

    @model_validator(mode="wrap")
    @classmethod
    def _read_schedules(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(values, dict):
            return validate(values)
        schedules = {}
        for name in cls.model_fields:
            if isinstance(values.get(name), list | tuple) and takes_schedule(cls, name):
                try:
                    schedules[name] = Schedule.of(values[name])
                except ValueError as error:
                    raise _BadSchedule(name, f"{error}.\nWrite it as {FORM}") from None
        plain = values | {name: max(schedule.values) for name, schedule in schedules.items()}
        for name, schedule in schedules.items():
            # A schedule may take the learning rate to 0 at some of its points, but not at all of them.
            for value in [v for v in schedule.values if v or name != "lr"] or [0.0]:
                cls._check_point(plain, name, value)
        section = validate(plain)
        section._schedules = schedules
        return section

    @classmethod
    def _check_point(cls, plain: dict[str, Any], name: str, value: float) -> None:
        try:
            cls.model_validate(plain | {name: value})
        except ValidationError as error:
            for fault in error.errors():
                if fault["loc"][:1] in ((name,), ()):
                    raise _BadSchedule(name, f"reaches {value:g}, which is not allowed: {_reason(fault)}") from None

    @model_serializer(mode="wrap")
    def _write_schedules(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return serialize(self) | {name: schedule.points() for name, schedule in self._schedules.items()}


def takes_schedule(schema: type[ScheduledSection], name: str) -> bool:
    field = schema.model_fields.get(name)
    return field is not None and _is_float(field.annotation) and name not in schema._fixed


class _BadSchedule(ValueError):
    """An invalid schedule. The arguments are the setting's name and a description of the problem."""


def _is_float(annotation: Any) -> bool:
    if get_origin(annotation) is Annotated:
        return _is_float(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return all(member is NoneType or _is_float(member) for member in get_args(annotation))
    return annotation is float


S = TypeVar("S", bound=Section)


def parse(schema: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """Validate `values`. The first problem raises a ConfigError, which names the dotted key that the user typed.

    This also reads the environment variables that `values` refers to, so check an untrusted config with `admit` first.
    """
    values = resolved(values, path=(prefix,) if prefix else ())
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A mistyped key also makes the right key count as missing. We report the typo, which is more helpful.
        fault = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
    path, given = [str(part) for part in fault["loc"]], fault["input"]
    key = ".".join(filter(None, [prefix, *path]))
    if fault["type"] == "extra_forbidden":
        raise ConfigError(f"unknown key {key}.\n{suggest(path[-1], _keys_at(schema, path[:-1]))}")
    if fault["type"] == "missing":
        raise ConfigError(f"{key} is missing.\nAdd it to your YAML, or pass +{key}=VALUE.")
    if isinstance(cause := fault.get("ctx", {}).get("error"), _BadSchedule):
        raise ConfigError(f"the schedule of {key}.{cause.args[0]} {cause.args[1]}.")
    if fault["type"] == "value_error" and isinstance(given, dict):
        raise ConfigError(f"{_reason(fault)}.")
    if fault["type"] in ("int_type", "float_type") and isinstance(given, list) and given and type(given[0]) is list:
        raise ConfigError(f"{key} cannot follow a schedule.\nGive it one number.")
    raise ConfigError(f"{key}={given!r} is not allowed: {_reason(fault)}.")


def _reason(fault: Mapping[str, Any]) -> str:
    return fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")


def _keys_at(schema: type[Section], path: list[str]) -> list[str]:
    for name in path:
        annotation: Any = schema.model_fields[name].annotation
        schema = getattr(annotation, "__args__", [annotation])[0]  # `X | None` stands for X
    return [field.alias or name for name, field in schema.model_fields.items()]
