"""Uploads the results that a job left on the head node's disk, because it was killed or its last upload failed."""

import uuid
from pathlib import Path

from rlpipe.store.buckets import Store
from rlpipe.store.locks import leased
from rlpipe.store.remote import blocks_of, is_mirrored

_SUMMARY, _METRICS = "summary.json", "metrics.jsonl"


def store_results(folder: Path, url: str) -> None:
    """Upload the folder of a run or a sweep to `url`, without deleting anything.

    Raises OSError if the upload fails, or ConfigError while another process is writing to one of the runs.
    """
    runs = [config.parent for config in [*folder.glob("config.yaml"), *folder.glob("*/config.yaml")]]
    for run in [folder] if folder in runs else runs:
        _store_run(run, url if run == folder else f"{url}/{run.name}")
    bucket = Store(url)
    for name in _files(folder):
        if not any((folder / name).is_relative_to(run) for run in runs) and not bucket.exists(name):
            bucket.upload(name, folder / name)


def _store_run(folder: Path, url: str) -> None:
    here, bucket = Store(folder), Store(url)
    if here.exists(_SUMMARY) and bucket.exists(_SUMMARY) and here.read(_SUMMARY) == bucket.read(_SUMMARY):
        return  # a run uploads its summary last, so everything else is already there
    with leased(url, uuid.uuid4().hex):
        if blocks_of(_METRICS, bucket.sizes())[1] > here.sizes().get(_METRICS, 0):
            return  # the bucket has a later state of the run, written by another machine
        for name in sorted(_files(folder), key=lambda name: name == _SUMMARY):
            bucket.upload(name, folder / name)


def _files(folder: Path) -> list[str]:
    return [name for name in Store(folder).names() if is_mirrored(name) and not (folder / name).is_symlink()]
