"""A script that waits until its stdin closes, and then kills every process that has a given environment variable."""

import contextlib
import sys
import time

_GRACE_S = 3  # time for Ray and wandb to clean up by themselves


def _main(marker: str) -> None:
    sys.stdin.read()
    time.sleep(_GRACE_S)
    import psutil

    for process in psutil.process_iter(["environ"]):
        if marker in (process.info["environ"] or {}):
            with contextlib.suppress(psutil.Error):
                process.kill()


if __name__ == "__main__":
    _main(sys.argv[1])
