"""The keys and messages that are stored in Redis. All values are JSON or safetensors, so reading them runs no code."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.fragment import Arrays, Fragment
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import SOLE, Lineup
from rlpipe.spec.metrics import Tally
from rlpipe.spec.plain import from_plain, to_plain
from rlpipe.spec.section import parse
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.variables import resolved

FORMAT = 3
_LONGEST_HEAD = 1 << 20

Number = Annotated[int, Field(ge=0, lt=2**53)]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{1,32}$")]
Entry = Mapping[bytes, bytes]  # the fields of a stream's entry


class Malformed(Exception):
    """Raised for an invalid message, which is then dropped."""


@dataclass(frozen=True)
class Keys:
    """The Redis keys of a run. All except `run` include the run's id, so no run reads what another left behind."""

    name: str
    run_id: str = ""

    @property
    def run(self) -> str:
        """The key that holds the id of the live run."""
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
    """Identifies published weights. The version alone cannot, since it goes back when a learner is restored."""

    epoch: Token  # a random id that changes whenever the learner restarts
    serial: Number  # counts the learner's publications within the epoch
    version: Number

    def covers(self, other: "Stamp") -> bool:
        return self.epoch == other.epoch and self.serial >= other.serial


class News(Message):
    """The fields of `Weights` other than its version and arrays."""

    env_steps: Number
    calls: str
    versions: dict[str, Number] = {}
    rival: Number | None = None  # the env steps of the self-play opponent whose weights are published too


class Order(Message):
    """A learner's request to a runner.

    It gives a running total of fragments, so losing or repeating one is harmless.
    """

    make_up_to: Number
    weights: Stamp  # the runner must act with these weights or newer ones


class Label(Message):
    """A fragment's fields other than its arrays."""

    offset: Number
    weights: Stamp
    tally: Tally
    policy: str = SOLE
    version: Number | None = None  # the version of that policy's weights, if the run has several policies


class Head(Message):
    """The header of a runner's message to its learner, which is a fragment, a heartbeat or a goodbye."""

    runner: Number
    session: Token  # a random id that changes whenever the runner restarts
    made: Number  # the number of fragments so far; any that did not arrive before this message are lost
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
    except Exception as error:  # safetensors' own error, or NumPy's for an unsupported type or shape
        raise Malformed("its arrays cannot be read") from error


def pack(head: Head, fragment: Fragment | None = None) -> Entry:
    entry = {b"head": head.model_dump_json().encode()}
    return entry if fragment is None else entry | {b"arrays": pack_arrays(fragment.arrays())}


def size_of(entry: Entry) -> int:
    return sum(len(name) + len(value) for name, value in entry.items())


def announce(job: Job) -> bytes:
    config: dict[str, Any] = job.config.plain() | {"work_dir": "."}  # each machine has its own
    config["transport"]["url"] = None  # each machine has its own URL for the server
    run = {
        "format": FORMAT,
        "config": to_plain(config),
        "specs": {policy: spec.model_dump() for policy, spec in job.specs.items()},
        "lineup": dataclasses.asdict(job.lineup),
        "num_parameters": job.num_parameters,
    }
    return json.dumps(run, default=str).encode()


def run_id(job: Job) -> str:
    """An id that is the same in every worker of a run, and changes if a resume changes any setting."""
    return hashlib.sha256(announce(job)).hexdigest()[:16]


def read_announcement(data: bytes, admit: Callable[[dict[str, Any]], dict[str, Any]]) -> Job:
    """Build the job that a run announced. `admit` checks the config before its environment variables are read."""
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
