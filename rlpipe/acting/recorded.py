"""Speeds up decisions on a CPU by replaying a recording of them as native code. Inputs and outputs are NumPy arrays."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.engine.tracing import Checks, Tracer
from rlpipe.spec.fragment import Arrays

Decide = Callable[[dict[str, Tensor]], dict[str, Tensor]]
MOST_SIZES = 8  # the most batch sizes that are recorded; any further sizes run eagerly


@dataclass(frozen=True)
class _Recording:
    tape: Any
    inputs: list[np.ndarray]  # the memory that the tape reads
    outputs: Arrays  # the memory that it writes
    checks: Checks = field(default_factory=Checks)

    def named(self, run: Callable[[], list[Tensor]]) -> dict[str, Tensor]:
        return {name: output.clone() for name, output in zip(self.outputs, run(), strict=True)}


class RecordedDecisions:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._recordings: dict[Any, _Recording | None] = {}  # by the layout of the inputs

    def replay(self, decide: Decide, inputs: Arrays) -> Arrays | None:
        """The outputs of `decide` for these inputs, or None if the caller must run it eagerly this time."""
        tracer, layout = self.tracer, tuple([(name, array.shape, array.dtype) for name, array in inputs.items()])
        if layout not in self._recordings and len(self._recordings) < MOST_SIZES:
            record = functools.partial(_record, decide, inputs)
            self._recordings[layout] = tracer.record(lambda: decide(_copies(inputs)), record)
        if (recording := self._recordings.get(layout)) is None:
            return None
        for place, array in zip(recording.inputs, inputs.values(), strict=True):
            place[...] = array
        tape = recording.tape
        if not tracer.may_replay(recording.checks) and not tracer.check(
            recording.checks,
            lambda: decide(_copies(inputs)),
            lambda: recording.named(tape),
            lambda: recording.named(tape.in_torch),
        ):
            return None
        tape()
        return {name: output.copy() for name, output in recording.outputs.items()}


def _copies(inputs: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.copy(array)) for name, array in inputs.items()}


def _record(decide: Decide, inputs: Arrays) -> _Recording:
    from rlpipe.engine.tape import Tape  # imported late, since the import may fail

    places = _copies(inputs)
    names: list[str] = []

    def run() -> list[Tensor]:
        # `decide` gets clones, since it may change its inputs in place.
        outputs = decide({name: place.clone() for name, place in places.items()})
        names.extend(outputs)
        return list(outputs.values())

    tape = Tape(run)
    outputs = {name: output.numpy() for name, output in zip(names, tape.outputs, strict=True)}
    return _Recording(tape, [place.numpy() for place in places.values()], outputs)
