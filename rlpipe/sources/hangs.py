"""Finds from a stack which call into an environment is running, so that the calls themselves need no bookkeeping.

The watchdog, the start-up check and the supervisor of a Ray worker all use this to say where an overdue process hangs.
"""

import traceback
from dataclasses import dataclass

from rlpipe.compat.stacks import Stack
from rlpipe.spec.errors import place_in

# `_BOUNDARY` lists the files from which rlpipe calls an environment. `_KINDS` maps the names of their functions to the
# kind of call that each makes.
_BOUNDARY = tuple(
    f"/rlpipe/sources/{name}.py"
    for name in ("atari", "base", "games", "gym", "info", "opening", "restarts", "singles", "threaded", "vector", "zoo")
)
CONSTRUCTOR, IMPORT, CLOSE, CALL = "constructor", "import", "close", "call"
_KINDS = {
    **dict.fromkeys(("__init__", "_make", "make", "make_game", "make_gym", "side_by_side"), CONSTRUCTOR),
    **dict.fromkeys(("creator_of", "import_registering"), IMPORT),
    **dict.fromkeys(("call", "call_and_remember"), CALL),
    **dict.fromkeys(("render", "picture", "render_first"), "render"),
    "state_size": "state",
    **{name: name for name in ("reset", "step", CLOSE)},
}
_SHORTEST_IMPORT_LIMIT_S = 20.0  # a time limit that suits a step may be too short to load a library
_FRAMES_SHOWN = 8


class Hung(BaseException):
    """A call into an environment is overdue. This is not an Exception, so that `except Exception` does not catch it."""


@dataclass(frozen=True)
class EnvCall:
    kind: str  # one of the values of `_KINDS`
    depth: int  # the index, in the whole stack, of the outermost frame that belongs to this call alone
    frames: Stack  # from that frame inwards

    def limit_s(self, timeout_s: float) -> float:
        return max(timeout_s, _SHORTEST_IMPORT_LIMIT_S) if self.kind == IMPORT else timeout_s

    @property
    def name(self) -> str:
        if self.kind != CALL:
            return self.kind
        return next((frame.name for frame in self.frames if frame.name not in ("apply", *_KINDS)), CALL)

    @property
    def place(self) -> str:
        return place_in(self.frames)

    @property
    def traceback(self) -> str:
        lines = traceback.format_list(self.frames[-_FRAMES_SHOWN:])
        return "Stack (most recent call last):\n" + "".join(lines).rstrip()

    def overdue(self, timeout_s: float) -> str:
        return (
            f"the environment's {self.name} has not returned for {self.limit_s(timeout_s):g} s ({self.place}).\n"
            f"If it is only slow, raise cluster.timeout_s.\n{self.traceback}"
        )


def call_in(stack: Stack) -> EnvCall | None:
    """The thread's innermost call into an environment, or None if there is none or a debugger has paused the thread."""
    ours = [index for index, frame in enumerate(stack) if frame.filename.endswith(_BOUNDARY)]
    kinds = [_KINDS[stack[index].name] for index in ours if stack[index].name in _KINDS]
    if not kinds or any("/bdb.py" in frame.filename or "pydevd" in frame.filename for frame in stack[ours[-1] :]):
        return None
    depth = min(ours[-1] + 1, len(stack) - 1)  # native code that rlpipe calls directly has no frame
    is_importing = kinds[-1] == CONSTRUCTOR and any(frame.name == "<module>" for frame in stack[depth:])
    return EnvCall(IMPORT if is_importing else kinds[-1], depth, stack[depth:])


def call_among(stacks: list[Stack]) -> EnvCall | None:
    """The call that is blocking a process, given the stacks of its threads with the main thread's last."""
    if not stacks or (call := call_in(stacks[-1])) is None:
        return None
    if stacks[-1][call.depth - 1].filename.endswith("/threaded.py"):
        # Under `env.threaded`, the main thread only waits for a copy's own thread.
        others = list(filter(None, map(call_in, stacks[:-1])))
        return next((other for other in others if other.kind == call.kind), others[0] if others else call)
    return call
