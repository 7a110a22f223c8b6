"""Creates or reopens a run's folder, and locks it for one job."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlpipe.spec.errors import warn
from rlpipe.spec.job import Job
from rlpipe.store import remote
from rlpipe.store.buckets import LOCK, Store
from rlpipe.store.checkpoints import in_step_order
from rlpipe.store.folder import RunFolder, unwritable
from rlpipe.store.locks import TRIAL_EXIT_S, TRIAL_LOCK, leased, locked
from rlpipe.store.trust import mark_as_own

# A resume does not download these files, because it does not read them and there can be many.
_NOT_READ = ("checkpoints/snapshot-", "tensorboard/", "videos/")


@contextlib.contextmanager
def claimed(job: Job) -> Iterator[RunFolder]:
    folder = RunFolder(job.config.run_dir)
    with contextlib.ExitStack() as held:
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            held.enter_context(locked(folder.path / LOCK, job.token))
            with locked(folder.path / TRIAL_LOCK, patience=TRIAL_EXIT_S):
                if not job.resumes:  # check again, since another run may have used the folder in the meantime
                    folder.check_unused(job.url)
                if job.url:
                    with remote.reaching(job.url):
                        held.enter_context(leased(job.url, job.token))
                        if job.resumes:  # the files at the URL win, since the run may have continued elsewhere
                            _clear_checkpoints(folder.path, job.url)
                            remote.download(job.url, folder.path, but=_NOT_READ)
                            Store(job.url).delete("summary.json")
                folder.open(job.config)
                mark_as_own(folder.path, job.config.plain())
        except OSError as error:
            raise unwritable(folder.path, error) from error
        yield folder


def _clear_checkpoints(folder: Path, url: str) -> None:
    """Remove the local states and best policies. If the bucket has missed the latest, set them aside instead."""
    states = list(folder.glob("checkpoints/state-*"))
    paths, uploaded = [*states, *folder.glob("checkpoints/best*")], Store(url).names("checkpoints")
    if _latest_step(states) <= _latest_step(map(Path, uploaded)):
        for path in paths:
            path.unlink()
        return
    aside = Path(tempfile.mkdtemp(prefix=".not-uploaded-", dir=folder))  # a hidden folder is not copied to the URL
    (aside / "checkpoints").mkdir()
    for path in paths:
        path.rename(aside / "checkpoints" / path.name)
    warn(
        f"this machine has later checkpoints than {url}, from which the run resumes. They are now in {aside}, which "
        "`rlpipe eval` and init_from accept"
    )


def _latest_step(paths: Iterable[Path]) -> int:
    return max(in_step_order(paths, "state"), default=-1)
