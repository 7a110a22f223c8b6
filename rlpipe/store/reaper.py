"""A script that waits for the end of its input, and then kills every process that has a certain variable."""

import contextlib
import sys
import time

_GRACE_S = 3  # Ray and wandb tidy up by themselves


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
