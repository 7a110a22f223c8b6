"""Records the failure of a run whose process is stuck in native code. The watchdog's sentinel process calls this."""

import functools

from rlpipe.sources.sentinel import LastWords
from rlpipe.spec.config import Experiment
from rlpipe.spec.job import Job
from rlpipe.spec.section import parse
from rlpipe.store.folder import RunFolder
from rlpipe.store.mirror import Mirror


def last_words_for(job: Job) -> LastWords:
    """Return a function that records the run's failure, given the reason.

    The function can be pickled, because it holds only the names of the user's classes.
    """
    config = parse(Experiment, job.config.plain())
    return functools.partial(_record_failure, Job(config, job.specs, job.num_parameters, url=job.url, token=job.token))


def _record_failure(job: Job, reason: str) -> None:
    folder = RunFolder(job.config.run_dir)
    folder.error_file.write_text(f"{reason}\n", encoding="utf-8")
    folder.finish(job, "failed", reason, folder.last_row("metrics") or {})
    if job.url:
        Mirror(folder.path, job.url, job.token).finish(joins_blocks=False)
