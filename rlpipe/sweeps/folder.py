"""A sweep's folder, which only one command may use at a time.

If the sweep is stored at a URL, this module uploads only sweep.json, and each trial uploads its own folder.
"""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from rlpipe.spec.errors import ConfigError
from rlpipe.store import remote
from rlpipe.store.buckets import LOCK, Store, is_url
from rlpipe.store.folder import RunFolder, unwritable
from rlpipe.store.locks import leased, locked
from rlpipe.sweeps import record
from rlpipe.sweeps.record import FILE_NAME, Sweep

_READ_OF_A_TRIAL = ("config.yaml", "summary.json", "evaluations.jsonl", "metrics.jsonl")


class SweepFolder:
    def __init__(self, run_dir: str) -> None:
        self.url = run_dir.rstrip("/") if is_url(run_dir) else None
        self.path = remote.staging(self.url) if self.url else Path(run_dir).expanduser().absolute()
        self.run_dir = self.url or str(self.path)

    def check_unused(self) -> None:
        for place in (self.run_dir, self.path):
            if remote.exists(f"{place}/{FILE_NAME}"):
                raise ConfigError(f"run_dir {place} already holds a sweep.\nChoose another, or use rlpipe resume.")
        RunFolder(self.path).check_unused(self.url)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                held.enter_context(locked(self.path / LOCK))
            except OSError as error:
                raise unwritable(self.path, error) from error
            if self.url:
                with remote.reaching(self.url):
                    held.enter_context(leased(self.url, uuid.uuid4().hex))
            yield

    def load(self) -> Sweep:
        if not self.url:
            return record.load(self.path)
        with remote.reaching(self.url):  # the copy at the URL wins, since another machine may have continued the sweep
            source, copy = Store(self.url), Store(self.path)
            copy.write(FILE_NAME, source.read(FILE_NAME))
            sweep = record.load(self.path)
            for trial in sweep.trials:
                if not source.exists(f"{trial.name}/config.yaml"):  # this trial never started training
                    shutil.rmtree(self.path / trial.name, ignore_errors=True)
                    continue
                for file in _READ_OF_A_TRIAL:
                    copy.delete(f"{trial.name}/{file}")
                remote.download(f"{self.url}/{trial.name}", self.path / trial.name, *_READ_OF_A_TRIAL)
        return sweep

    def save(self, sweep: Sweep) -> None:
        try:
            sweep.save(self.path)
        except OSError as error:
            raise unwritable(self.path, error) from error
        if self.url:
            with remote.reaching(self.url):
                Store(self.url).write(FILE_NAME, (self.path / FILE_NAME).read_bytes())
