"""The JSON files of a run."""

import json
from pathlib import Path
from typing import Any

from rlpipe.store.buckets import write_atomically


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=2, allow_nan=False, ensure_ascii=False) + "\n").encode())
