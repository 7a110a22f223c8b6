"""A launch from start to end: start the cluster, follow the job, restart it if it is lost, shut down, and fetch."""

import contextlib
import shlex
import time
from pathlib import Path

from rlpipe.launch.aws import Aws
from rlpipe.launch.entry import holds_a_run
from rlpipe.launch.gcp import Gcp
from rlpipe.launch.jobs import RayJobs
from rlpipe.launch.kubernetes import Kubernetes
from rlpipe.launch.plan import Plan
from rlpipe.launch.shell import say
from rlpipe.launch.slurm import Slurm
from rlpipe.launch.target import SAVE_S, State, Target
from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.store.remote import download

_TARGETS: dict[str, type[Target]] = {
    "aws": Aws,
    "gcp": Gcp,
    "kubernetes": Kubernetes,
    "slurm": Slurm,
    "existing": RayJobs,
}
_POLL_S = 3
_LONGEST_POLL_S = 30  # a long job is polled less often, to spare a shared scheduler
_SILENCE_S = 600  # the command stops following a cluster that has not answered for this long
_SEEN = "followed.log"  # a copy of the job's output, which outlives the cluster
_LAST = "last-state"
_STARTED = "started"  # a marker file: a cluster may be running and costing money, and only this folder can end it
_ENDED = "ended"  # a marker file: the user took the cluster down, so a command that follows it must not restart it


def open_target(plan: Plan, folder: Path) -> Target:
    return _TARGETS[plan.settings["target"]](plan, folder.absolute())


def was_started(folder: Path) -> bool:
    return (folder / _STARTED).exists()


def command(target: Target, verb: str) -> str:
    return shlex.join(["rlpipe", "launch", verb, str(target.folder)])


def check_unused(target: Target) -> None:
    """Refuse a name or a run folder that is in use.

    A launch that fails takes down the cluster with its name, so that name must not belong to another launch.
    """
    try:
        taken, has_run = target.exists(), holds_a_run(target.plan.run_dir)
    except RunError as error:
        raise ConfigError(str(error)) from error
    if taken:
        raise ConfigError(f"a launch named {target.plan.name} exists there already.\nChoose another launch.name.")
    if has_run:
        raise ConfigError(
            f"{target.plan.run_dir} already holds a run.\nName another run_dir, or continue it: rlpipe launch up DIR"
        )


def run(target: Target, keep: bool, detach: bool) -> None:
    (target.folder / _STARTED).touch()
    (target.folder / _ENDED).unlink(missing_ok=True)
    target.plan = target.plan.model_copy(update={"keep": keep})
    if target.starts_afresh:
        _down(target)
    submitted, hurried, leaves_it = False, False, False
    try:
        _up(target)
        submitted = True
        say(f"submitted; to end it from another terminal: {command(target, 'down')}")
        if leaves_it := detach:
            say(f"to follow it: {command(target, 'logs')} --follow")
            return
        state = _see_through(target)
        # The fault may be in this machine's connection, so we leave the cluster running.
        if leaves_it := state.phase == "unknown" and not (target.folder / _ENDED).exists():
            raise RunError(
                f"the cluster has not answered for {_SILENCE_S // 60} minutes, and the job may well be running: "
                f"{state.detail}\nTo follow it again: {command(target, 'logs')} --follow. "
                f"At its end, use fetch and down."
            )
    except KeyboardInterrupt:
        say("saving and stopping; interrupt again to skip the save")
        hurried = True
        stop(target)
        hurried = False
        raise
    finally:
        if not leaves_it:
            _conclude(target, keep, submitted, hurried)
    if state.phase != "finished":
        kind = ConfigError if state.exit_status == 2 else RunError
        raise kind(f"the job ended as {state}.\nTo continue it from its last checkpoint: {command(target, 'up')}")


def follow(target: Target) -> State:
    """Print the job's output until the job ends, or until the cluster has not answered for a long time."""
    began_at = heard_at = time.monotonic()
    last: State | str | None = None
    noted = 0
    while True:
        state = target.state()
        if state.phase == "unknown":
            target.close()  # a connection that looks open may be dead
        else:
            heard_at = time.monotonic()
            with contextlib.suppress(RunError):
                if state.phase != "absent" and (text := target.new_output(ended=not state.live)):
                    say(text, end="")
                    noted = _note(target.folder / _SEEN, text, noted)
        if (news := state if state.phase == "running" else state.phase) != last:
            say(f"job: {state}")
            _note(target.folder / _LAST, str(state))
            last = news
        if state.phase == "unknown" and not (target.folder / _ENDED).exists():
            if time.monotonic() > heard_at + _SILENCE_S:
                return state
        elif not state.live:
            return state
        time.sleep(min(_POLL_S + (time.monotonic() - began_at) / 100, _LONGEST_POLL_S))


def status_of(target: Target) -> str:
    state, last = target.state(), target.folder / _LAST
    if state.phase == "absent" and last.exists():
        return f"gone; last seen as {last.read_text(encoding='utf-8')}"
    return str(state)


def log_of(target: Target) -> str:
    with contextlib.suppress(RunError):
        if target.state().phase not in ("absent", "unknown"):
            return target.log()
    if not (target.folder / _SEEN).exists():
        raise RunError(f"the job has no output to show: it is {target.state()}.")
    return (target.folder / _SEEN).read_text(encoding="utf-8", errors="replace")


def stop(target: Target) -> None:
    """Ask the job to save and stop, and wait for it. Do nothing if it cannot be reached."""
    with contextlib.suppress(RunError, OSError):
        if target.state().live:
            target.stop()
            deadline = time.monotonic() + SAVE_S + 30
            while target.state().live and time.monotonic() < deadline:
                time.sleep(1)


def end(target: Target, force: bool = False) -> None:
    (target.folder / _ENDED).touch()
    if not force:
        stop(target)
    _down(target, force)


def fetch(target: Target, to: Path | None = None) -> Path:
    run_dir = target.plan.run_dir
    if not holds_a_run(run_dir):
        where = "" if "://" in run_dir else " on this machine"
        raise RunError(f"{run_dir} holds no run{where}.")
    if "://" not in run_dir and to is None:
        return Path(run_dir)
    to = to or target.folder / "results"
    try:
        download(run_dir, to)
    except OSError as error:
        raise RunError(f"cannot copy {run_dir} to {to}: {error}") from error
    return to


def _note(path: Path, text: str, start: int = 0) -> int:
    """Write `text` at the byte offset `start`, and return the offset of its end.

    Writing at an offset, and not appending, lets two commands that follow one job share the file.
    """
    data = text.encode()
    # A full disk on this machine must not end the job on the cluster.
    with contextlib.suppress(OSError), path.open("r+b" if start else "wb") as file:
        file.seek(start)
        file.write(data)
    return start + len(data)


def _up(target: Target) -> None:
    for step in target.up():
        target.shell.take(step)


def _down(target: Target, force: bool = False) -> None:
    try:
        if target.exists():
            if not force:
                target.await_results()
            for step in target.down():
                target.shell.take(step)
    except RunError as error:
        raise RunError(
            f"{error}\nThe cluster may still be running. Try again: {command(target, 'down')}"
            + " (--force discards any results that are not saved yet)" * (not force)
        ) from error
    except KeyboardInterrupt:
        say(f"the cluster may still be running; to end it: {command(target, 'down')}")
        raise


def _see_through(target: Target) -> State:
    for restarts_left in reversed(range(1 + target.restarts)):
        state = follow(target)
        if state.phase != "lost" or not restarts_left or (target.folder / _ENDED).exists():
            break
        say("the job was lost; starting it again, from its last checkpoint")
        _down(target)
        _up(target)
    return state


def _conclude(target: Target, keep: bool, submitted: bool, hurried: bool) -> None:
    if keep:
        say(f"the cluster is kept, and costs money until: {command(target, 'down')}")
    else:
        _down(target, hurried)
    if submitted:
        try:
            say(f"results: {fetch(target)}")
        except (ConfigError, RunError) as error:
            say(f"no results were fetched: {error}")
