"""Records the operators that a function calls, and replays them as native code, with no Python and no autograd.

A tape is to a CPU what a CUDA graph is to a GPU, and has the same limit: every decision that the function made in
Python is frozen. Import this module late, so that the caller can fall back on eager execution if the import fails.
"""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from rlpipe.engine.lowering import lower
from rlpipe.engine.native.crew import Crew
from rlpipe.engine.plan import Plan
from rlpipe.engine.program import Program
from rlpipe.engine.recorder import Call, Recorder
from rlpipe.engine.stepwise import Stepwise


class Tape:
    """A replay reads the same tensors that the function read, so new inputs and weights must be copied into those."""

    def __init__(self, function: Callable[[], Sequence[Tensor]], crew: Crew | None = None) -> None:
        """Calls `function` once. Raises Untraceable if its operators depend on the values of tensors."""
        with Stepwise(), Recorder() as recorder:
            results = function()
        self._calls, self._results = recorder.calls, recorder.described(results)
        plan = lower(self._calls, self._results, recorder.densities)
        self._program = Program(plan, self._results, crew or Crew())
        self.outputs = self._program.outputs

    def __call__(self) -> list[Tensor]:
        """Returns `outputs`, which the next replay overwrites."""
        return self._program()

    @functools.cached_property
    def in_torch(self) -> Callable[[], list[Tensor]]:
        """A slow replay with torch's kernels, which round exactly as the function's own do."""
        return Program(Plan(list(self._calls)), self._results, Crew())

    @property
    def left_to_torch(self) -> list[Call]:
        """The calls that have no native kernel."""
        return [step for step in self._program.steps if isinstance(step, Call)]
