"""The files in the bucket through which a cloud's head node and the launcher communicate.

Unlike SSH, they work from any address, and after the cluster is gone.
"""

import contextlib
import dataclasses
import functools
import json
import time
from collections.abc import Iterator

from rlpipe.launch.target import State
from rlpipe.spec.errors import RunError
from rlpipe.store.buckets import Store

_STALE_S = 600


@dataclasses.dataclass(frozen=True)
class Report:
    state: State  # the state stays live until the results are in the bucket
    at: float  # by the head's clock

    @property
    def is_stale(self) -> bool:
        return time.time() > self.at + _STALE_S


class Bulletin:
    """One job's report, log and stop request. They are in a hidden folder, so downloads of the run skip them."""

    def __init__(self, run_dir: str, job_id: str) -> None:
        self.url = f"{run_dir}/.launch/{job_id}"

    def post(self, state: State) -> None:
        with self._reaching() as store:
            store.write("report.json", json.dumps(dataclasses.asdict(state) | {"at": time.time()}).encode())

    def report(self) -> Report | None:
        with self._reaching() as store:
            if not store.exists("report.json"):
                return None
            fields = json.loads(store.read("report.json"))
        at = fields.pop("at")
        return Report(State(**fields), at)

    def post_log(self, text: str) -> None:
        with self._reaching() as store:
            store.write("job.log", text.encode(errors="replace"))

    def log(self) -> str:
        with self._reaching() as store:
            return store.read("job.log").decode(errors="replace")

    def ask_to_stop(self) -> None:
        with self._reaching() as store:
            store.write("stop", b"stop\n")

    def is_asked_to_stop(self) -> bool:
        with self._reaching() as store:
            return store.exists("stop")

    @functools.cached_property
    def _store(self) -> Store:
        return Store(self.url)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[Store]:
        try:
            yield self._store
        except OSError as error:
            cause = str(error).partition("\n")[0]
            raise RunError(f"cannot reach {self.url}: {cause}") from error
