"""Finds the newest full checkpoint that a run can continue from, and tracks the replay files that checkpoints need."""

import dataclasses
import shlex
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rlpipe.spec.job import Job
from rlpipe.spec.reports import Snapshot
from rlpipe.store.best import is_same_task
from rlpipe.store.buckets import REPLAY_FOLDER, Store
from rlpipe.store.checkpoints import Checkpoint, DamagedError, read_checkpoint, read_parts, state_paths


def newest_state(job: Job, warn: Callable[[str], None]) -> Snapshot | None:
    """Return the newest state whose replay is intact, or else the newest readable state without its replay.

    Damaged states are renamed to *.damaged.
    """
    store, fallback = Store(job.storage), None
    is_whole: dict[str, bool] = {}
    passed_over: list[Path] = []
    for path in reversed(state_paths(Path(job.config.run_dir))):
        try:
            state = _for_this_task(read_checkpoint(path), job)
        except DamagedError as error:
            warn(f"{str(error).splitlines()[0]} Using the one before it.")
            path.replace(path.with_suffix(".damaged"))
            continue
        files = {name: crc for part in state.parts for name, crc in part.get("files", {}).items()}
        is_whole |= {name: _has(store, name, crc) for name, crc in files.items() if name not in is_whole}
        if all(is_whole[name] for name in files) and (files or not fallback):
            for newer in passed_over:  # otherwise the next save would delete this state and keep the newer one
                newer.replace(newer.with_suffix(".damaged"))
            return state
        passed_over.append(path)
        if files:
            lost = next(name for name in files if not is_whole[name])
            warn(f"the replay of {path.name} is damaged or missing ({lost}).")
        fallback = fallback or dataclasses.replace(state, parts=without_replay(state.parts))
    return fallback


def _for_this_task(saved: Checkpoint, job: Job) -> Snapshot:
    """Return the saved state. If the task has changed, keep the pool's members but clear their outdated ratings."""
    state = saved.snapshot
    if not state.pool or is_same_task(saved.config, job.config):
        return state
    return dataclasses.replace(state, pool=tuple(dataclasses.replace(rival, elo=None) for rival in state.pool))


def without_replay(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: value for key, value in part.items() if key != "files"} for part in parts]


def replay_in_use(states: Iterable[Path]) -> set[str]:
    return {name for path in states for part in read_parts(path) for name in part.get("files", {})}


def missing_states(run_dir: str) -> str:
    return (
        f"{run_dir} has trained, but its checkpoints/state-* files are gone.\n"
        f"Put them back, or start a new run from its best policy with {shlex.quote(f'init_from={run_dir}')}"
    )


def drop_unused_replay(run_dir: Path) -> None:
    """Delete the replay files that no kept state needs, including those left by an interrupted save."""
    store = Store(run_dir)
    for name in set(store.names(REPLAY_FOLDER)) - replay_in_use(state_paths(run_dir)):
        store.delete(name)


def _has(store: Store, name: str, crc: int) -> bool:
    try:
        return zlib.crc32(store.read(name)) == crc
    except FileNotFoundError:
        return False
