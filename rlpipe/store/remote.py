"""Reads a run whose run_dir is a URL. Such a run works in a local folder, which `Mirror` copies to the URL."""

import atexit
import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rlpipe.spec.errors import ConfigError
from rlpipe.store.buckets import REPLAY_FOLDER, Store, is_url

# A bucket cannot append to a file. So the start of a growing file is stored under its own name, and the rest in blocks
# named NAME.blocks/OFFSET.
BLOCKS = ".blocks/"
_THREADS = 8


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


def local_copy(place: str | Path, *starts: str) -> Path:
    """Return a local folder unchanged, or `download` a URL to a temporary folder that is deleted at exit."""
    if not is_url(place):
        return Path(place).expanduser()
    parent = Path(tempfile.mkdtemp(prefix="rlpipe-"))
    atexit.register(shutil.rmtree, parent, ignore_errors=True)
    folder = parent / str(place).rstrip("/").rpartition("/")[2]
    download(str(place), folder, *starts)
    return folder


def download(url: str, folder: Path, *starts: str, but: tuple[str, ...] = ()) -> None:
    """Download a run, without its replay and its hidden files.

    With `starts`, only names that begin with one of them are downloaded. Names that begin with one of `but` are
    skipped.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with reaching(url):
        source = Store(url)
        sizes = {name: size for name, size in source.sizes().items() if name.startswith(starts or "")}
        names = [name for name in sizes if is_mirrored(name) and BLOCKS not in name and not name.startswith(but)]

        def fetch(name: str) -> None:
            whole, _, offset = name.partition(BLOCKS)
            with contextlib.suppress(FileNotFoundError):  # a run that is still going may have deleted an old state
                if offset:
                    data = source.read(name)
                    with (folder / whole).open("r+b") as file:
                        file.seek(int(offset))
                        file.write(data)
                else:
                    source.download(name, folder / name)

        side_by_side(fetch, names)
        side_by_side(fetch, [block for name in names for block in blocks_of(name, sizes)[0]])


def blocks_of(name: str, sizes: dict[str, int]) -> tuple[list[str], int]:
    """Return the blocks that continue a file without a gap, and the file's length including those blocks."""
    found, length = [], sizes.get(name, 0)
    tails = (block.removeprefix(name + BLOCKS) for block in sizes if block.startswith(name + BLOCKS))
    for offset in sorted(int(tail) for tail in tails if tail.isdecimal()):
        block = f"{name}{BLOCKS}{offset}"
        if offset <= length < offset + sizes[block]:
            found.append(block)
            length = offset + sizes[block]
    return found, length


def side_by_side(call: Callable[[str], None], names: list[str]) -> None:
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(call, names))


def is_mirrored(name: str) -> bool:
    """Whether `Mirror` copies this file.

    It skips the replay, which the learners write directly to the URL, and hidden files, such as locks and partial
    files.
    """
    return f"{REPLAY_FOLDER}/" not in name and not any(part.startswith(".") for part in name.split("/"))
