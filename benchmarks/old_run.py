"""What a long history and a slow bucket cost: a run with 500,000 rows, on moto behind a proxy that delays requests."""

import contextlib
import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import boto3
from common import ROOT, read_rows

_ROWS, _ROWS_PER_EVALUATION, _DELAY_S, _SECONDS = 500_000, 10, 0.1, 130
_METHODS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")
_TIME, _SAMPLED = "time_total_s", "num_env_steps_sampled_lifetime"


def _pass_on(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2**20):
            if data.startswith(_METHODS):
                time.sleep(_DELAY_S)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def slow_bucket() -> Iterator[Any]:
    """Yields a client. The variables lead every process that starts meanwhile to the proxy."""
    from moto.server import ThreadedMotoServer

    (moto := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()

    class Proxy(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(moto.get_host_and_port()) as server:
                threading.Thread(target=_pass_on, args=(self.request, server), daemon=True).start()
                _pass_on(server, self.request)

    proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy)
    proxy.daemon_threads = True
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}", "EC2_METADATA_DISABLED": "true"}
    settings |= {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "DEFAULT_REGION": "us-east-1"}
    os.environ.update({f"AWS_{name}": value for name, value in settings.items()})
    (client := boto3.client("s3")).create_bucket(Bucket="results")
    try:
        yield client
    finally:
        proxy.shutdown()
        moto.stop()


def peak_mb(folder: Path, *arguments: Any) -> int:
    """The resident memory of the command's largest process, libraries included."""
    # Through a small process, since a child's peak starts at the size of the one that forked it.
    script = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=sys.stderr); "
    script += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    command = [sys.executable, "-c", script, sys.executable, "-m", "rlpipe", *map(str, arguments)]
    return int(subprocess.check_output(command, cwd=folder)) * 1024 // 10**6


def age(path: Path, count: int, rising: list[str]) -> None:
    """Replace a file's rows with `count` copies of its last, whose `rising` keys lead up to it."""
    last = read_rows(path)[-1]
    with path.open("w") as file:
        for number in range(1, count + 1):
            row = last | {key: last[key] * number / count for key in rising}
            file.write(json.dumps(row | ({"timestamp": last["timestamp"] - count + number} if _TIME in row else {})))
            file.write("\n")


def other_share(path: Path, since_s: float) -> float:
    """Of the learner's time: saving, and answering the trial."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 10**6))
        rows = [row for row in map(json.loads, file.readlines()[1:]) if row[_TIME] > since_s]
    spans = [(row[_TIME] - before[_TIME], row.get("profile/learner/other") or 0) for before, row in pairwise(rows)]
    return sum(span * share for span, share in spans) / sum(span for span, _ in spans)


def old_run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=ROOT / "outputs") as place, slow_bucket() as client:
        home, url = Path(place), "s3://results/old"
        young, old = home / "young", home / "old"
        endless = ["stop.env_steps=null", "stop.eval_return=null", "profile=true", "logger.videos=false"]
        peak_mb(home, *endless, "stop.time_s=5", f"run_dir={young}")
        shutil.copytree(young, old, ignore=shutil.ignore_patterns("wandb*", ".*"))  # so wandb lacks all of it
        age(old / "metrics.jsonl", _ROWS, [_TIME, _SAMPLED])
        age(old / "evaluations.jsonl", _ROWS // _ROWS_PER_EVALUATION, ["time_s", "env_steps"])
        size = (old / "metrics.jsonl").stat().st_size
        for path in filter(Path.is_file, old.rglob("*")):
            client.upload_file(str(path), "results", f"old/{path.relative_to(old)}")
        shutil.rmtree(old)
        report_mb = peak_mb(home, "report", url, "--out", "report.html")
        old_mb, young_mb = (peak_mb(home, "resume", run, f"stop.time_s={5 + _SECONDS}") for run in (url, young))
        old_share, young_share = (
            other_share(run / "metrics.jsonl", 6) for run in (home / "outputs/remote/results/old", young)
        )
    return {
        "what": f"CartPole with {_ROWS:,} rows ({size / 1e6:.0f} MB) in a bucket that takes {_DELAY_S * 1000:.0f} ms a "
        f"request, resumed for {_SECONDS} s. In brackets, a new run on the local disk",
        "found": f"`profile/learner/other`, which holds saving and the loop's own bookkeeping, is {old_share:.1%} "
        f"({young_share:.1%}). The largest "
        f"process of `resume` peaks at {old_mb} MB ({young_mb}), and `report` at {report_mb} MB",
    }
