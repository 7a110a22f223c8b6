"""The measurements of docs/faults.md: a soak with random kills, the cost of saving and of age, and the most runners."""

import argparse
import contextlib
import json
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from common import ROOT, load, read_rows, replace_table, save
from old_run import old_run

_SAMPLED = "num_env_steps_sampled_lifetime"
_MOST_GROWTH, _SOLVED = 0.1, 475  # a soak fails if its memory grows by more, or its best return on CartPole is lower


class Run:
    def __init__(self, overrides: list[str]) -> None:
        self.folder = ROOT / "outputs" / "benchmarks" / time.strftime("%Y%m%d-%H%M%S-endurance")
        command = [sys.executable, "-m", "rlpipe", "stop.env_steps=null", "stop.eval_return=null", *overrides]
        self.process = subprocess.Popen([*command, f"run_dir={self.folder}"], cwd=ROOT, stdout=subprocess.DEVNULL)

    def row(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, IndexError):
            return read_rows(self.folder / "metrics.jsonl")[-1]
        return {}

    def workers(self) -> list[dict[str, Any]]:
        path = self.folder / "workers.json"
        return json.loads(path.read_text()) if path.exists() else []

    def memory(self) -> int:
        """Of all its processes. Memory that belongs to files is left out: other programs change their share of it."""
        total, driver = 0, psutil.Process(self.process.pid)
        for member in [driver, *driver.children(recursive=True)]:
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{member.pid}/smaps_rollup").read_text().splitlines()
                total += sum(
                    1024 * int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem"))
                )
        return total

    def every(self, seconds: float) -> Iterator[dict[str, Any]]:
        while self.process.poll() is None:
            yield self.row()
            time.sleep(seconds)
        if self.process.returncode:
            raise SystemExit(f"the run ended with status {self.process.returncode}")


def soak(minutes: float = 20) -> dict[str, Any]:
    """Kills a random worker every 40 to 80 s. Memory counts while all workers are up and the replay is full."""
    slow = ["env=gym", "env.id=benchmarks.sleepy:SleepyCartPole-v0", "+env.kwargs.delay=0.001"]
    sizes = ["cluster.num_env_runners=2", "replay.capacity=50000", "evaluation.episodes=4", "checkpoint.every_s=20"]
    run = Run([*slow, *sizes, f"stop.time_s={60 * minutes}"])
    rng, kills, memory, due = random.Random(0), [], [], time.monotonic() + 90
    for row in run.every(5):
        workers = run.workers()
        if len(workers) < 4 or row.get("env_runners/num_healthy") != 2 or row["replay/size"] < 45_000:
            continue
        if time.monotonic() > due - 20 and row["time_total_s"] < 60 * minutes:
            memory.append(run.memory())
        if time.monotonic() > due and row["time_total_s"] < 60 * minutes - 30:
            victim = rng.choice(workers)
            psutil.Process(victim["pid"]).send_signal(signal.SIGKILL)
            kills.append(victim["role"])
            due = time.monotonic() + rng.uniform(40, 80)
    quarter, row = len(memory) // 4, run.row()
    first, last = statistics.median(memory[:quarter]), statistics.median(memory[-quarter:])
    counts = ", ".join(f"{kills.count(role)} of the {role}" for role in sorted(set(kills))).replace("_", " ")
    result = {
        "what": f"Soak: {minutes:g} minutes of training, with SIGKILLs: {counts}",
        "found": f"Memory went from {first / 1e6:,.0f} to {last / 1e6:,.0f} MB ({last / first - 1:+.1%}; medians of "
        f"the first and last quarter). {row[_SAMPLED]:,} env steps, best evaluation "
        f"{row['evaluation/best_return_mean']:.0f}",
    }
    # Kills wait until all workers are up, so few kills mean that a worker was not replaced.
    if len(kills) < minutes / 2 or last / first - 1 > _MOST_GROWTH or row["evaluation/best_return_mean"] < _SOLVED:
        raise SystemExit(
            f"the soak failed. {result['what']}. {result['found']}.\n"
            f"It needs {minutes / 2:g} kills, at most {_MOST_GROWTH:.0%} more memory, and a return of {_SOLVED}."
        )
    return result


def runners(count: int = 31) -> dict[str, Any]:
    run = Run(
        [f"cluster.num_env_runners={count}", "cluster.num_envs_per_env_runner=2", "stop.time_s=20", "logger=none"]
    )
    memory = max(run.memory() for _ in run.every(5))
    row = run.row()
    return {
        "what": f"{count} runner processes on CartPole",
        "found": f"{row['env_runners/num_healthy']:.0f} healthy, {memory / 1e9:.1f} GB of memory, "
        f"{row[_SAMPLED]:,} env steps in 20 s",
    }


def saving(stored: int = 1_000_000, steps_per_s: int = 1_000) -> dict[str, Any]:
    """Times the learner's saves with a full replay of Pong, fed with 16,000 recorded steps again and again."""
    import dataclasses
    import itertools

    from rlpipe.config.compose import compose
    from rlpipe.config.preflight import prepare
    from rlpipe.learning.loop import LearnerLoop
    from rlpipe.runtime.inline import InlineRunners
    from rlpipe.spec.lineup import SOLE
    from rlpipe.store.claims import claimed

    with tempfile.TemporaryDirectory(dir=ROOT / "outputs") as folder:
        job = prepare(
            *compose(["env=atari", "cluster=inline", f"replay.capacity={stored}", f"run_dir={folder}"]), print
        )
        source = InlineRunners(job)
        loop, recorded = LearnerLoop(job, source), [source.runners[0].sample() for _ in range(32)]
        length, interval = job.config.cluster.rollout_fragment_length, job.config.checkpoint.every_s
        stream = (dataclasses.replace(f, offset=i * length) for i, f in enumerate(itertools.cycle(recorded)))
        seconds = []
        with claimed(job):
            for steps in [stored, *[interval * steps_per_s] * 3]:
                for fragment in itertools.islice(stream, int(steps) // recorded[0].final.size):
                    loop.trainees[SOLE].feed.add(fragment, lag=0)
                start = time.perf_counter()
                loop.checkpoint()
                seconds.append(time.perf_counter() - start)
    whole, *later = seconds
    return {
        "what": f"Saving {stored:,} Pong steps, with {interval * steps_per_s:,.0f} new each {interval:g} s",
        "found": f"{', '.join(f'{s:.2f}' for s in later)} s a save: at most {max(later) / interval:.1%} of the time. "
        f"The whole replay at once takes {whole:.1f} s",
    }


MEASUREMENTS = {"soak": soak, "saving": saving, "runners": runners, "old_run": old_run}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=" ".join(MEASUREMENTS))
    parser.add_argument(
        "--no-save", action="store_true", help="leave benchmarks/results/ and docs/faults.md as they are"
    )
    args = parser.parse_args()
    for name in args.names:
        print(result := MEASUREMENTS[name](), flush=True)
        if not args.no_save:
            save(f"endurance_{name}", result)
    if not args.no_save:
        results = [result for name in MEASUREMENTS if (result := load(f"endurance_{name}"))]
        rows = [[result["what"], result["found"]] for result in results]
        replace_table("faults.md", "endurance", [["Measurement", "Result"], *rows])
