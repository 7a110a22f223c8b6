"""Files under a folder or a URL. A write leaves either the old file or the new one, whenever the process dies."""

import os
from pathlib import Path
from typing import Any

from rlpipe.core.errors import ConfigError

LOCK = ".lock"  # holds the token of the job that writes the run
REPLAY_FOLDER = "checkpoints/replay"
_SCHEMES = ("s3", "gs", "file")
_CONNECT_S, _REQUEST_S = 5, 60


def is_url(place: object) -> bool:
    return "://" in str(place)


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Store:
    """Every fault is an OSError."""

    def __init__(self, root: str | Path) -> None:
        scheme, _, path = str(root).partition("://") if is_url(root) else ("file", "", str(root))
        if scheme not in _SCHEMES or not path:
            raise ConfigError(
                f"{root} is not a URL that rlpipe can write to.\nUse s3://BUCKET/PATH or gs://BUCKET/PATH."
            )
        self._root = path.rstrip("/")
        self._bucket = None if scheme == "file" else _file_system(scheme, path.partition("/")[0])

    def read(self, name: str) -> bytes:
        if self._bucket is None:
            return Path(self._root, name).read_bytes()
        with self._bucket.open_input_stream(f"{self._root}/{name}", compression=None) as file:
            return file.read()

    def write(self, name: str, data: bytes) -> None:
        if self._bucket is None:
            path = Path(self._root, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)
        else:  # an object appears whole or not at all
            with self._bucket.open_output_stream(f"{self._root}/{name}", compression=None) as file:
                file.write(data)

    def delete(self, name: str) -> None:
        if self._bucket is None:
            Path(self._root, name).unlink(missing_ok=True)
        elif self.exists(name):
            self._bucket.delete_file(f"{self._root}/{name}")

    def exists(self, name: str) -> bool:
        if self._bucket is None:
            return Path(self._root, name).is_file()
        return self._bucket.get_file_info(f"{self._root}/{name}").is_file

    def names(self, folder: str = "") -> list[str]:
        """Of all files below `folder`, from the root."""
        if self._bucket is None:
            paths = [str(path) for path in Path(self._root, folder).rglob("*") if path.is_file()]
        else:
            from pyarrow.fs import FileSelector

            below = FileSelector(f"{self._root}/{folder}".rstrip("/"), allow_not_found=True, recursive=True)
            paths = [info.path for info in self._bucket.get_file_info(below) if info.is_file]
        return sorted(os.path.relpath(path, self._root) for path in paths)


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
    )
