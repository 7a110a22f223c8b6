"""A run whose run_dir is a URL works in a local folder, which is mirrored there."""

import atexit
import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rlpipe.core.errors import ConfigError
from rlpipe.core.store import REPLAY_FOLDER, Store, is_url


def staging(url: str) -> Path:
    return Path.cwd() / "outputs" / "remote" / url.partition("://")[2].strip("/")


@contextlib.contextmanager
def reaching(url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"cannot reach {url}: {cause}\nCheck the bucket's name and your credentials.") from error


def exists(url: str) -> bool:
    """Whether there is a file at this URL or path."""
    folder, _, name = url.rpartition("/")
    with reaching(folder):
        return Store(folder or ".").exists(name)


def local_copy(place: str | Path, below: str = "") -> Path:
    """A folder as it is. Of a URL, a copy without the replay, which lasts as long as this process."""
    if not is_url(place):
        return Path(place).expanduser()
    parent = Path(tempfile.mkdtemp(prefix="rlpipe-"))
    atexit.register(shutil.rmtree, parent, ignore_errors=True)
    folder = parent / str(place).rstrip("/").rpartition("/")[2]
    download(str(place), folder, below)
    return folder


def download(url: str, folder: Path, below: str = "") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with reaching(url):
        source, copy = Store(url), Store(folder)
        for name in filter(_is_mirrored, source.names(below)):
            with contextlib.suppress(FileNotFoundError):  # a live run drops its old states
                copy.write(name, source.read(name))


class Mirror:
    def __init__(self, folder: str | Path, url: str) -> None:
        self._folder, self._store = Path(folder), Store(url)
        self._sent: dict[str, tuple[int, int]] = {}

    def sync(self) -> None:
        """Upload what has changed, and then drop the states that the folder has dropped."""
        names = list(filter(_is_mirrored, Store(self._folder).names()))
        for name in names:
            path = self._folder / name
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                if not path.is_symlink() and self._sent.get(name) != (stamp := (stat.st_size, stat.st_mtime_ns)):
                    self._store.write(name, path.read_bytes())
                    self._sent[name] = stamp
        for name in self._store.names("checkpoints"):
            if name.startswith("checkpoints/state-") and name not in names:
                self._store.delete(name)


def _is_mirrored(name: str) -> bool:
    """Learners write the replay straight to the URL. Hidden files are locks and half-written ones."""
    return f"{REPLAY_FOLDER}/" not in name and not any(part.startswith(".") for part in name.split("/"))
