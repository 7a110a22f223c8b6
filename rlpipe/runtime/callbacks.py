"""Calls a run's callbacks, and saves their states, their metrics and their calls to the environments."""

import contextlib
import io
import json
import math
import numbers
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlpipe.runtime.reporter import EVAL_INFO_PREFIX, Reporter
from rlpipe.spec import metrics
from rlpipe.spec.callback import Callback
from rlpipe.spec.calls import Call
from rlpipe.spec.errors import ConfigError, RunError, describe
from rlpipe.spec.job import Job, allow_imports_from
from rlpipe.spec.plain import from_plain, to_plain
from rlpipe.spec.reports import Evaluation
from rlpipe.spec.targets import LOCAL, Given, import_target
from rlpipe.store.buckets import write_atomically

Printed = tuple[str, str]  # to stdout, and to stderr

_FILE = "callbacks.json"
_MANY_CALLS_BYTES = 1_000_000
_BUILT_IN = {value for name, value in vars(metrics).items() if name.isupper() and isinstance(value, str)}
# wandb reserves the names with a leading underscore. Under score/, only the run's own four names are reserved.
_BUILT_IN_PREFIXES = ("_", EVAL_INFO_PREFIX, *(n for n in _BUILT_IN - {metrics.SCORE_PREFIX} if n.endswith("/")))


def class_name(entry: Mapping[str, Any]) -> str:
    return str(entry.get("_target_")).rpartition(".")[2]


def _named(entries: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each entry with the name that its state is saved under, such as Promote, or Promote#2 for a second one."""
    seen: Counter[str] = Counter()
    for entry in entries:
        seen[name := class_name(entry)] += 1
        yield (name if seen[name] == 1 else f"{name}#{seen[name]}"), entry


def build_callbacks(entries: Sequence[Mapping[str, Any]]) -> dict[str, Callback | None]:
    """Build the callbacks, by name. A callback is None if it was passed as an object, but not again on resume."""
    return {name: _build(entry) for name, entry in _named(entries)}


def _build(entry: Mapping[str, Any]) -> Callback | None:
    arguments = dict(entry)
    target = arguments.pop("_target_", None)
    if not isinstance(target, str):
        raise ConfigError(f"the entry {entry} of callbacks names no class.\nAdd _target_: module.Class to it.")
    if LOCAL in target and not isinstance(target, Given):
        return None
    found = import_target("callbacks", target)
    if isinstance(found, Callback):
        return found
    if not (isinstance(found, type) and issubclass(found, Callback)):
        raise ConfigError(f"the callback {target} is not a subclass of rlpipe.Callback.")
    try:
        return found(**arguments)
    except Exception as error:
        raise ConfigError(
            f"the callback {target} raised {describe(error)}.\nIt is built with its entry's other keys: {arguments}."
        ) from error


def hand_back_states(job: Job) -> None:
    """Load the saved states into the caller's callback objects, since the trial's process only changed copies."""
    states = _read(Path(job.config.run_dir)).get("states", {})
    for name, entry in _named(job.config.callbacks):
        target = entry["_target_"]
        if name in states and isinstance(target, Given) and isinstance(callback := target.load(), Callback):
            callback.load_state_dict(from_plain(states[name]))


def _read(run_dir: Path) -> dict[str, Any]:
    try:
        saved = json.loads((run_dir / _FILE).read_bytes())
        return {"states": dict(saved["states"]), "logged": dict(saved["logged"]), "calls": list(saved["calls"])}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError) as error:
        raise RunError(
            f"{run_dir / _FILE} is damaged: {describe(error)}.\n"
            "Repair it, or delete it to go on without the callbacks' states and calls."
        ) from error


class LiveRun:
    """The `Run` that callbacks receive. It records their requests, and the trial carries them out."""

    def __init__(self, job: Job, reporter: Reporter) -> None:
        self.run_dir = Path(job.config.run_dir)
        self.logged: metrics.Row = {}
        self.calls = ""  # all calls to the environments so far, one on each line
        self.stop_requested = False
        self._job, self._reporter = job, reporter

    @property
    def env_steps(self) -> int:
        return self._reporter.counters.steps

    def log(self, values: Mapping[str, float]) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f"run.log takes a dict of numbers by name, and got {values!r}")
        checked = {name: _metric(name, value) for name, value in values.items()}
        self.logged |= checked
        self._reporter.add_logged(checked)

    def stop(self) -> None:
        self.stop_requested = True

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        if not isinstance(method, str):
            raise TypeError(f"run.call_envs takes the name of a method, and got {method!r}")
        self.calls += Call(method, args, kwargs).line()


def _metric(name: Any, value: Any) -> float | None:
    if not (isinstance(name, str) and name):
        raise TypeError(f"a metric's name is text, and run.log got {name!r}")
    if name in _BUILT_IN or name.startswith(_BUILT_IN_PREFIXES):
        raise ValueError(f"{name} is kept for the built-in metrics; log yours under another name")
    number = value.item() if getattr(value, "shape", None) == () else value  # NumPy's and torch's scalars
    if not isinstance(number, numbers.Real):
        raise TypeError(f"run.log takes numbers, and {name} is {value!r}")
    if isinstance(number, numbers.Integral):
        return int(number)
    return float(number) if math.isfinite(number) else None


class Callbacks:
    """A run's callbacks, as the trial calls them.

    `relays` means that the trial is not in the user's process. The callbacks then run in the user's working directory,
    and their output is captured so that the user's process can print it.
    """

    def __init__(self, job: Job, reporter: Reporter, warn: Callable[[str], None], relays: bool) -> None:
        self.run = LiveRun(job, reporter)
        self._job, self._reporter, self._warn, self._relays = job, reporter, warn, relays
        self._callbacks: dict[str, Callback] = {}
        self._states: dict[str, Any] = {}  # in JSON form, including the states of callbacks that are now absent
        self._stdout, self._stderr = io.StringIO(), io.StringIO()
        self._is_open = self._has_warned = False

    def open(self) -> None:
        """Build the callbacks, and restore the states, metrics and calls that an earlier attempt saved."""
        saved = _read(self.run.run_dir)
        if self._job.config.callbacks:
            allow_imports_from(*self._job.import_paths)
        with self._as_the_user():
            built = build_callbacks(self._job.config.callbacks)
        self._callbacks = {name: callback for name, callback in built.items() if callback is not None}
        self._states = saved.get("states", {})
        self.run.calls = "".join(json.dumps(call) + "\n" for call in saved.get("calls", []))
        self.run.logged = saved.get("logged", {})
        self._reporter.add_logged(self.run.logged)
        if absent := [name for name in built if name not in self._callbacks]:
            self._warn(
                f"the run goes on without its callbacks {', '.join(absent)}; their states and their calls to the "
                "environments are kept. To have them back, use rlpipe.resume(run_dir, callbacks=[...])"
            )
        for name, callback in self._callbacks.items():
            if name in self._states:
                with self._calling(name, "load_state_dict"):
                    callback.load_state_dict(from_plain(self._states[name]))
        self._is_open = True

    def on_report(self) -> None:
        for name, callback in self._callbacks.items():
            with self._calling(name, "on_report"):
                callback.on_report(self.run, dict(self._reporter.row))

    def on_evaluation(self, evaluation: Evaluation) -> None:
        for name, callback in self._callbacks.items():
            with self._calling(name, "on_evaluation"):
                callback.on_evaluation(self.run, evaluation)

    def save(self) -> None:
        """Write callbacks.json. If a `state_dict` fails, write that callback's previous state, and then raise."""
        if not (self._is_open and self._callbacks):
            return
        failure = None
        for name, callback in self._callbacks.items():
            try:
                with self._calling(name, "state_dict"):
                    self._states[name] = to_plain(callback.state_dict(), path="state")
            except RunError as error:
                failure = failure or error
        calls = ",\n".join(self.run.calls.splitlines())  # one call on each line, so that it is easy to delete
        states, logged = json.dumps(self._states), json.dumps(self.run.logged)
        text = f'{{"states": {states},\n"logged": {logged},\n"calls": [\n{calls}\n]}}\n'
        write_atomically(self.run.run_dir / _FILE, text.encode())
        if failure:
            raise failure

    def with_cure(self, reason: str) -> str:
        """If `run.call_envs` caused the failure, add advice to `reason`, since a resume would repeat the call."""
        if self.run.calls and "call_envs" in reason.partition("\n")[0] and not reason.startswith("the callback"):
            return f"{reason}\nA resume repeats the calls in {_FILE}: delete a wrong one there first."
        return reason

    def take_printed(self) -> Printed:
        printed = self._stdout.getvalue(), self._stderr.getvalue()
        for stream in (self._stdout, self._stderr):  # emptied in place, since a logging handler may hold one
            stream.seek(0)
            stream.truncate()
        return printed

    @contextlib.contextmanager
    def _calling(self, name: str, method: str) -> Iterator[None]:
        try:
            with self._as_the_user():
                yield
        except (Exception, SystemExit) as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename == __file__:
                frames = frames.tb_next
            story = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise RunError(f"the callback {name} failed in {method} with {cause}\n{story}") from error
        if len(self.run.calls) > _MANY_CALLS_BYTES and not self._has_warned:
            self._has_warned = True
            self._warn(
                "the calls of run.call_envs have passed 1 MB, and all of them are sent with the weights. "
                "Call only when something changes, and with small arguments"
            )

    @contextlib.contextmanager
    def _as_the_user(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._relays and self._job.config.callbacks:
                stack.enter_context(contextlib.redirect_stdout(self._stdout))
                stack.enter_context(contextlib.redirect_stderr(self._stderr))
                with contextlib.suppress(OSError):  # on another node, Ray has already put us in a copy of it
                    stack.enter_context(contextlib.chdir(self._job.config.work_dir))
            yield
