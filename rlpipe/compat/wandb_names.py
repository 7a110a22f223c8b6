"""The things that we need from wandb and that it has no public API for."""

import contextlib
import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# A .wandb file is a header followed by LevelDB log blocks. A record is stored whole or split into pieces, and each
# piece has its own header.
_FILE_HEADER_BYTES, _BLOCK_BYTES, _PIECE = 7, 32768, struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4


def stored_settings() -> Any:
    """wandb's settings, read from its files and environment variables.

    `wandb.setup()` would start a process, and would cache its first answer for the rest of this process.
    """
    import wandb

    folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    settings = wandb.Settings(settings_system=str(folder / "settings"))
    with _silence():
        settings.update_from_system_settings()
        settings.update_from_env_vars(dict(os.environ))
    return settings


def stored_key(settings: Any) -> str | None:
    """The API key for the server in `settings`, searched for in the same order as wandb does.

    `wandb.login` would also print messages and write settings.
    """
    from wandb.sdk.lib import wbauth

    with _silence():
        key = os.environ.get("WANDB_API_KEY") or wbauth.read_netrc_auth(host=settings.base_url) or settings.api_key
    return wbauth.AuthApiKey(host=settings.base_url, api_key=key).api_key if key else None  # checks its form


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    from wandb.errors import term

    before, term._silent = term._silent, True
    try:
        yield
    finally:
        term._silent = before


def last_step(run: Any) -> int:
    """The last step in a resumed run's history, or -1 for a new run. `run.step` starts at 0 in both cases."""
    return run.summary.get("_step", -1) if run.resumed else -1


def release_id(run_id: str) -> None:
    """Free the run id that a failed or pending `wandb.init` still holds. There is no run object to call `finish` on."""
    import wandb

    wandb.setup().ensure_service().inform_finish(run_id)


def last_logged(path: Path, metric: str) -> tuple[float | None, int]:
    """Return the metric's last value in a .wandb file, and the offset at which the last complete record ends.

    It reads from the end of the file, and only as far back as it must.
    """
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    size, blocks = path.stat().st_size, 2
    while True:
        start = max(0, size // _BLOCK_BYTES - blocks) * _BLOCK_BYTES
        records = list(_records(path, start))
        for data, _ in reversed(records):
            for item in Record.FromString(data).history.item:
                if metric in (item.key, *item.nested_key):
                    return json.loads(item.value_json), records[-1][1]
        if not start:
            return None, records[-1][1] if records else 0
        blocks *= 2


def _records(path: Path, start: int) -> Iterator[tuple[bytes, int]]:
    """Yield each complete record that begins at or after `start`, a block's offset, with the offset of its end."""
    with path.open("rb") as file:
        file.seek(start or _FILE_HEADER_BYTES)
        pieces: list[bytes] = []
        while True:
            if (left := -file.tell() % _BLOCK_BYTES) < _PIECE.size:
                file.seek(left, os.SEEK_CUR)
            if len(header := file.read(_PIECE.size)) < _PIECE.size:
                return
            _, size, kind = _PIECE.unpack(header)
            if len(piece := file.read(size)) < size:
                return
            if kind in (_WHOLE, _FIRST):
                pieces = [piece]
            elif pieces:
                pieces.append(piece)
            if pieces and kind in (_WHOLE, _LAST):
                yield b"".join(pieces), file.tell()
                pieces = []
