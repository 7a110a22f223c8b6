"""Running rlpipe as its users do, and reading what it leaves."""

import contextlib
import json
import os
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import psutil

import rlpipe

COMMAND = [sys.executable, "-m", "rlpipe"]
PATIENCE_S = 240  # only ends a hang: no test measures speed
SMALL = [
    "network.hidden=[16]",
    "algorithm.batch_size=32",
    "replay.learning_starts=200",
    "cluster.num_envs_per_env_runner=4",
    "evaluation.episodes=2",
    "stop.eval_return=null",
    "stop.env_steps=1500",
]


def train(*overrides):
    """A short inline run."""
    return rlpipe.train(["cluster=inline", "logger=none", *SMALL, *overrides], quiet=True)


def rows_of(run_dir, name="metrics"):
    path = Path(run_dir) / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def summary_of(run_dir):
    return json.loads((Path(run_dir) / "summary.json").read_text())


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@contextlib.contextmanager
def started(*arguments, command=COMMAND):
    """The command, in a process group of its own like a terminal's job. Yields it and its descendants' finder."""
    seen = set()

    def family():
        with contextlib.suppress(psutil.NoSuchProcess):
            seen.update(psutil.Process(process.pid).children(recursive=True))
        return seen

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, *arguments], start_new_session=True, **pipes) as process:
        try:
            yield process, family
        finally:
            for member in family():
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def alive(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if lives(process)]


def wandb_records(run_dir):
    """An offline file is a 7-byte header, then LevelDB log blocks of 32 KiB."""
    from wandb.proto import wandb_internal_pb2  # the GPU tests use this module on machines without wandb

    (path,) = Path(run_dir).glob("wandb/offline-run-*/*.wandb")
    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield wandb_internal_pb2.Record.FromString(pieces)
            pieces = b""
