"""The warden runs on a cloud's head node beside the job, and shuts the cluster down even if the launcher is gone.

`python -m rlpipe.launch.warden watch ORDERS ADDRESS` returns once the job has ended and its results are in the bucket.
`python -m rlpipe.launch.warden end ORDERS` then terminates the machines. Ray is stopped in between, since its
autoscaler would otherwise replace them. ORDERS is the folder that holds the plan.
"""

import contextlib
import fcntl
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from rlpipe.launch.bulletin import Bulletin
from rlpipe.launch.cloud import HEAD_OUTPUTS, RayCloud
from rlpipe.launch.jobs import FORGOTTEN, RayJobs
from rlpipe.launch.lifecycle import open_target
from rlpipe.launch.plan import Plan
from rlpipe.launch.rescue import store_results
from rlpipe.launch.shell import say
from rlpipe.launch.target import State
from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.store.buckets import LOCK
from rlpipe.store.remote import staging

_POLL_S, _POST_S = 3.0, 30.0
_SUBMIT_S = 1800  # how long the launcher may take to submit the job
_SILENCE_S = 600  # how long Ray may be silent before the job counts as lost
_GRACE_S = 60  # time for a launcher that follows the job to read the last output and take the cluster down itself


class Warden:
    def __init__(self, jobs: RayJobs, folder: Path) -> None:
        """`folder` is the head's copy of the run."""
        self._jobs, self._folder, self._url = jobs, folder, jobs.plan.run_dir
        self._bulletin = Bulletin(self._url, jobs.job_id)
        self._post_at = 0.0

    def watch(self) -> None:
        ending = self._follow()
        say(f"the job has ended as {ending}")
        while True:  # never give up, since this disk may hold the only copy
            try:
                with ThreadPoolExecutor(1) as thread:
                    storing = thread.submit(self._store)
                    while wait([storing], _POLL_S).not_done:
                        self._keep_posted(State("running"))
                storing.result()
                self._bulletin.post(ending)
                return
            except (OSError, ConfigError, RunError) as error:
                say(f"the results are not stored yet: {error}")
                self._keep_posted(State("running"))
                time.sleep(_POST_S)

    def _follow(self) -> State:
        known, deadline = None, time.monotonic() + _SUBMIT_S
        while True:
            state = self._jobs.state()
            if state.phase != "unknown" and (known or state != FORGOTTEN):
                if not state.live:
                    return state
                known, deadline = state, time.monotonic() + _SILENCE_S
            elif time.monotonic() > deadline and not _is_held(self._folder):
                return State("lost", state.detail if known else "no job was submitted")
            with contextlib.suppress(RunError):
                if self._bulletin.is_asked_to_stop():
                    if not known and state == FORGOTTEN:
                        return State("stopped")
                    self._jobs.stop()
            self._keep_posted(known or State("pending"))
            time.sleep(_POLL_S)

    def _store(self) -> None:
        store_results(self._folder, self._url)
        try:
            log = self._jobs.log()
        except RunError as error:
            log = f"the job's output could not be read: {error}\n"
        self._bulletin.post_log(log)

    def _keep_posted(self, state: State) -> None:
        if time.monotonic() >= self._post_at:
            try:
                self._bulletin.post(state)
                self._post_at = time.monotonic() + _POST_S
            except RunError as error:
                say(str(error))


def _is_held(folder: Path) -> bool:
    """Whether the job's process still holds its run folder's lock. This works even if Ray's Jobs API is down."""
    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def main(verb: str, orders: str, address: str | None = None) -> None:
    folder = Path(orders).absolute()
    plan = Plan.load(folder)
    if verb == "end":
        # Survive this machine's shutdown, since one more request follows the one that terminates it.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        cloud = open_target(plan, folder)
        assert isinstance(cloud, RayCloud)
        cloud.end_from_within()
        return
    os.chdir(Path(HEAD_OUTPUTS).expanduser().parent)
    Warden(RayJobs(plan.model_copy(update={"address": address}), folder), staging(plan.run_dir)).watch()
    threading.Event().wait(None if plan.keep else _GRACE_S)


if __name__ == "__main__":
    main(*sys.argv[1:])
