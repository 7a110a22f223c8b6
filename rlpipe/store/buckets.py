"""Reads and writes files under a folder or a URL. Writes are atomic, even if the process is killed."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rlpipe.spec.errors import ConfigError

LOCK = ".lock"  # holds the token of the job that writes the run
REPLAY_FOLDER = "checkpoints/replay"
_SCHEMES = ("s3", "gs", "file")
_CONNECT_S, _REQUEST_S = 5, 60
_COPY_BYTES = 2**23
_mounts: dict[str, Callable[..., Any]] = {}


def mount(root: str, forward: Callable[..., Any]) -> None:
    """Register a way to use a `root` that only another machine can reach.

    Every `Store` that this process creates for `root` from now on passes its `read`, `write` and `exists` calls to
    `forward(method, *arguments)`.
    """
    _mounts[root] = forward


def is_url(place: object) -> bool:
    return "://" in str(place)


def write_atomically(path: Path, data: bytes) -> None:
    with _replacing(path) as file:
        file.write(data)


def drop_partial_files(folder: Path) -> None:
    """Delete the temporary files that remain when a process is killed in the middle of a write."""
    for path in folder.glob(".*.partial"):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Store:
    """The files under a local folder, or under an s3:// or gs:// URL. A failed operation always raises OSError."""

    def __init__(self, root: str | Path) -> None:
        scheme, _, path = str(root).partition("://") if is_url(root) else ("file", "", str(root))
        if scheme not in _SCHEMES or not path:
            raise ConfigError(
                f"{root} is not a URL that rlpipe can write to.\nUse s3://BUCKET/PATH or gs://BUCKET/PATH."
            )
        self._root = path.rstrip("/")
        self.is_bucket = scheme != "file"
        self._forward = _mounts.get(str(root))
        self._bucket = None if self._forward or not self.is_bucket else _file_system(scheme, path.partition("/")[0])

    def read(self, name: str) -> bytes:
        if self._forward:
            return self._forward("read", name)
        with self._reading(name) as file:
            return file.read()

    def write(self, name: str, data: bytes) -> None:
        if self._forward:
            self._forward("write", name, data)
            return
        with self._writing(name) as file:
            file.write(data)

    def upload(self, name: str, path: Path) -> None:
        with path.open("rb") as source, self._writing(name) as copy:
            shutil.copyfileobj(source, copy, _COPY_BYTES)

    def download(self, name: str, path: Path) -> None:
        with self._reading(name) as source, Store(path.parent)._writing(path.name) as copy:
            shutil.copyfileobj(source, copy, 4 * _COPY_BYTES)

    def delete(self, name: str) -> None:
        if self._bucket is None:
            Path(self._root, name).unlink(missing_ok=True)
        elif self.exists(name):
            self._bucket.delete_file(f"{self._root}/{name}")

    def exists(self, name: str) -> bool:
        if self._forward:
            return self._forward("exists", name)
        if self._bucket is None:
            return Path(self._root, name).is_file()
        return self._bucket.get_file_info(f"{self._root}/{name}").is_file

    def names(self, folder: str = "") -> list[str]:
        """Return the names of all files below `folder`, relative to the store's root."""
        return sorted(self.sizes(folder))

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Return the size in bytes of each file below `folder`, by its name relative to the store's root."""
        sizes = {}
        if self._bucket is None:
            for parent, _, names in os.walk(Path(self._root, folder)):
                for name in names:
                    with contextlib.suppress(FileNotFoundError):
                        sizes[f"{parent}/{name}"] = Path(parent, name).stat().st_size
        else:
            from pyarrow.fs import FileSelector

            below = FileSelector(f"{self._root}/{folder}".rstrip("/"), allow_not_found=True, recursive=True)
            sizes = {info.path: info.size for info in self._bucket.get_file_info(below) if info.is_file}
        return {os.path.relpath(path, self._root): size for path, size in sizes.items()}

    def _reading(self, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
        if self._bucket is None:
            return Path(self._root, name).open("rb")
        return self._bucket.open_input_stream(f"{self._root}/{name}", compression=None)

    def _writing(self, name: str) -> contextlib.AbstractContextManager[BinaryIO]:
        if self._bucket is None:
            Path(self._root, name).parent.mkdir(parents=True, exist_ok=True)
            return _replacing(Path(self._root, name))
        # A bucket shows the file only once the stream is closed, so no temporary file is needed.
        return self._bucket.open_output_stream(f"{self._root}/{name}", compression=None)


def _file_system(scheme: str, bucket: str) -> Any:
    import datetime

    from pyarrow import fs

    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=datetime.timedelta(seconds=_REQUEST_S))
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return fs.S3FileSystem(
        region=region if endpoint else fs.resolve_s3_region(bucket),
        endpoint_override=endpoint,
        connect_timeout=_CONNECT_S,
        request_timeout=_REQUEST_S,
        background_writes=False,  # with background writes, a large file would queue up in memory
        allow_delayed_open=True,  # a small file takes one request
    )
