"""Uploads files to a bucket in the background."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from rlpipe.store.buckets import Store

_THREADS, _MOST_UNSENT_BYTES = 4, 2**30


class WriteBehind(Store):
    """Keeps each file in memory until it is uploaded. `write` blocks only while more than 1 GiB is waiting."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._threads = ThreadPoolExecutor(_THREADS, "upload")
        self._unsent: dict[str, bytes] = {}
        self._sending: list[Future[None]] = []

    def write(self, name: str, data: bytes) -> None:
        while sum(map(len, list(self._unsent.values()))) > _MOST_UNSENT_BYTES:
            if not (busy := [future for future in self._sending if not future.done()]):
                self.settle(patient=True)
            wait(busy, return_when=FIRST_COMPLETED)
        self._unsent[name] = data
        self._sending.append(self._threads.submit(self._send, name))

    def settle(self, patient: bool) -> None:
        """Raise OSError unless every written file has been uploaded, and start the failed uploads again.

        With `patient`, wait for the uploads and for one retry before deciding.
        """
        if wait(self._sending, None if patient else 0).not_done:
            raise OSError("the last one is still being uploaded")
        faults = [fault for future in self._sending if (fault := future.exception())]
        self._sending = [self._threads.submit(self._send, name) for name in list(self._unsent)]
        if patient:
            faults = [fault for future in self._sending if (fault := future.exception())]
        if faults:
            raise faults[0]

    def _send(self, name: str) -> None:
        super().write(name, self._unsent[name])
        del self._unsent[name]
