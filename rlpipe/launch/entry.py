"""The job's entry point on a cluster: `python -m rlpipe.launch.entry JOB.json [CODE.zip]`.

It starts the run, or resumes it if the run folder already holds one.
"""

import json
import os
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from rlpipe.spec.errors import ConfigError
from rlpipe.store import remote

VARIABLES_FILE = ".rlpipe-variables.json"
OUTPUTS = "RLPIPE_OUTPUTS"  # the environment variable that names the folder that outputs/ should link to


def load_variables() -> None:
    """Set the environment variables that the launcher sent with the code.

    Ray's workers call this too, because they start in the folder that holds that code.
    """
    if (path := Path(VARIABLES_FILE)).exists():
        os.environ.update(json.loads(path.read_text(encoding="utf-8")))


def holds_a_run(run_dir: str) -> bool:
    return any(remote.exists(f"{run_dir.rstrip('/')}/{name}") for name in ("config.yaml", "sweep.json"))


def main(job_file: str, code: str | None = None) -> None:
    job = json.loads(Path(job_file).read_text(encoding="utf-8"))
    for name in ("rlpipe", "ray", "torch"):
        if (here := metadata.version(name).partition("+")[0]) != (wanted := job["versions"][name]):
            print(f"warning: this cluster has {name} {here}, and the job was launched with {wanted}.", flush=True)
    if code:
        shutil.unpack_archive(code, folder := tempfile.mkdtemp(prefix="rlpipe-code-"))
        os.chdir(folder)
    load_variables()
    if (outputs := os.environ.get(OUTPUTS)) and not os.path.lexists("outputs"):
        (lasting := Path(outputs).expanduser()).mkdir(parents=True, exist_ok=True)
        Path("outputs").symlink_to(lasting)
    try:
        # This launch wrote the run itself, so we trust it even though it comes from a bucket.
        arguments = ["resume", job["run_dir"], "--trust"] if holds_a_run(job["run_dir"]) else job["arguments"]
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    # Replace this process, so that rlpipe receives the signals and sets the exit status.
    os.execv(sys.executable, [sys.executable, "-m", "rlpipe", *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
