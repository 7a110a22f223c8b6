"""What lies in Redis, and under which keys. All of it is JSON or safetensors, so reading it runs no code."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from rlpipe.spec.config import Experiment, parse
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.fragment import Arrays, Fragment
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import SOLE, Lineup
from rlpipe.spec.metrics import Tally
from rlpipe.spec.plain import from_plain, to_plain
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.variables import resolved

FORMAT = 3
_LONGEST_HEAD = 1 << 20

Number = Annotated[int, Field(ge=0, lt=2**53)]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{1,32}$")]
Entry = Mapping[bytes, bytes]  # the fields of a stream's entry


class Malformed(Exception):
    """A message that is dropped."""


@dataclass(frozen=True)
class Keys:
    """All but `run` hold the run's id, so that no run reads what another left."""

    name: str
    run_id: str = ""

    @property
    def run(self) -> str:
        """The id of the live run."""
        return f"{self.name}:run"

    @property
    def announcement(self) -> str:
        return self._key("announcement")

    @property
    def ended(self) -> str:
        return self._key("ended")

    def inbox(self, rank: int) -> str:
        return self._key(f"inbox:{rank}")

    def weights(self, rank: int) -> str:
        return self._key(f"weights:{rank}")

    def orders(self, session: str) -> str:
        return self._key(f"orders:{session}")

    def seat(self, index: int) -> str:
        return self._key(f"seat:{index}")

    def _key(self, tail: str) -> str:
        return f"{self.name}:{self.run_id}:{tail}"


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, ser_json_inf_nan="constants")


class Stamp(Message):
    """Names published weights. The version alone cannot, since it goes back when a learner is restored."""

    epoch: Token  # one life of a learner
    serial: Number  # its publications so far
    version: Number

    def covers(self, other: "Stamp") -> bool:
        return self.epoch == other.epoch and self.serial >= other.serial


class News(Message):
    """What `Weights` has beside its version and arrays."""

    env_steps: Number
    calls: str
    versions: dict[str, Number] = {}
    rival: Number | None = None  # the env steps of the pool's member whose weights lie beside these


class Order(Message):
    """A learner's word to a runner. It is a total, so a lost or repeated order does no harm."""

    make_up_to: Number
    weights: Stamp  # these or newer


class Label(Message):
    """What a fragment has beside its arrays."""

    offset: Number
    weights: Stamp
    tally: Tally
    policy: str = SOLE
    version: Number | None = None  # of that policy, if the run has several


class Head(Message):
    """A runner's word to its learner: a fragment, a sign of life, or a goodbye."""

    runner: Number
    session: Token  # one life of a runner
    made: Number  # fragments so far. Those that have not arrived before this message are lost
    label: Label | None = None
    leaving: bool = False


M = TypeVar("M", bound=Message)


def read(kind: type[M], data: bytes | None, longest: float = _LONGEST_HEAD) -> M:
    if data is None or len(data) > longest:
        raise Malformed(f"its {kind.__name__.lower()} is missing or too long")
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        raise Malformed(f"its {kind.__name__.lower()} cannot be read") from error


def pack_arrays(arrays: Arrays) -> bytes:
    return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})


def unpack_arrays(data: bytes | None) -> Arrays:
    try:
        return safetensors.numpy.load(data or b"")
    except Exception as error:  # its own error, or NumPy's for a type or shape that NumPy lacks
        raise Malformed("its arrays cannot be read") from error


def pack(head: Head, fragment: Fragment | None = None) -> Entry:
    entry = {b"head": head.model_dump_json().encode()}
    return entry if fragment is None else entry | {b"arrays": pack_arrays(fragment.arrays())}


def size_of(entry: Entry) -> int:
    return sum(len(name) + len(value) for name, value in entry.items())


def announce(job: Job) -> bytes:
    config: dict[str, Any] = job.config.plain() | {"work_dir": "."}  # each machine has its own
    config["transport"]["url"] = None  # and its own way to the server
    run = {
        "format": FORMAT,
        "config": to_plain(config),
        "specs": {policy: spec.model_dump() for policy, spec in job.specs.items()},
        "lineup": dataclasses.asdict(job.lineup),
        "num_parameters": job.num_parameters,
    }
    return json.dumps(run, default=str).encode()


def run_id(job: Job) -> str:
    """The same in every worker of a run, and another once a resume has changed a setting."""
    return hashlib.sha256(announce(job)).hexdigest()[:16]


def read_announcement(data: bytes, admit: Callable[[dict[str, Any]], dict[str, Any]]) -> Job:
    """`admit` checks the config before its environment variables are read."""
    try:
        run = json.loads(data)
        if run["format"] != FORMAT:
            raise ValueError("another format")
        config = resolved(admit(from_plain(run["config"])))
        try:
            specs = TypeAdapter(dict[str, EnvSpec]).validate_python(run["specs"])
            lineup = TypeAdapter(Lineup).validate_python(run["lineup"])
            return Job(parse(Experiment, config), specs, int(run["num_parameters"]), lineup=lineup)
        except ConfigError as error:
            raise ValueError("other settings") from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ConfigError("the run's config cannot be read.\nInstall the version of rlpipe that it uses.") from error
