"""Random faults against short runs: `chaos.py SEED ROUNDS`, in a mount namespace. Each round resumes the one before."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from running import COMMAND, PATIENCE_S, SMALL, alive, rows_of, wait_until

NAMESPACE = ["unshare", "--mount", "--map-root-user"]
DISK, LOG = Path("disk"), Path("console.txt")
RUN = DISK / "run"
TIME = "time_total_s"
COUNTS = (TIME, "num_env_steps_sampled_lifetime", "num_env_steps_trained_lifetime", "num_updates_lifetime")
SETTINGS = [
    *(*SMALL, "env=gym", "env._target_=chaos_env.Simulated", "stop.env_steps=null", "checkpoint.every_s=0.5"),
    *("evaluation.every_env_steps=500", "cluster.rollout_fragment_length=16", "cluster.max_restarts=9"),
]
ENV = """
import subprocess, tiny_envs

class Simulated(tiny_envs.Troubled):
    def __init__(self):
        super().__init__(delay=0.001)
        self.simulator = subprocess.Popen(["sleep", "600"])

    def close(self):
        self.simulator.kill()
        self.simulator.wait()
"""


def mount(megabytes):
    DISK.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "none", DISK], check=True)


@contextlib.contextmanager
def full_disk():
    with contextlib.suppress(OSError), (DISK / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(2**20))
    try:
        yield
    finally:
        (DISK / "filler").unlink()


def summary():
    return json.loads((RUN / "summary.json").read_text()) if (RUN / "summary.json").exists() else None


def states():
    return list(RUN.glob("checkpoints/state-*.safetensors"))


class Round:
    def __init__(self, rng, arguments):
        self.rng, self.seen, self.signals, self.lost_its_states = rng, set(), {}, False
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen([*COMMAND, *arguments], start_new_session=True, **pipes)
        with self.process.stdout as pipe, LOG.open("w") as log:
            self.console = subprocess.Popen(["cat"], stdin=pipe, stdout=log)

    def family(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return alive(self.seen)

    def wait_for(self, condition):
        wait_until(lambda: self.process.poll() is not None or condition())

    def kill_the_command(self):
        self.signals[signal.SIGKILL] = time.time()
        self.process.kill()

    def kill_a_worker(self):
        with contextlib.suppress(OSError, IndexError):
            workers = {worker["pid"] for worker in json.loads((RUN / "workers.json").read_text())}
            self.rng.choice([member for member in self.family() if member.pid in workers]).kill()

    def kill_the_trial(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in self.family():
                if "Trainable" in "".join(member.cmdline()[:1]):
                    member.kill()

    def interrupt(self):
        signum = self.rng.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
        self.signals[signum] = time.time()
        with contextlib.suppress(ProcessLookupError):
            self.rng.choice([os.kill, os.killpg])(self.process.pid, signum)

    def fill_the_disk(self):
        with full_disk():
            time.sleep(self.rng.uniform(0.5, 4))

    def close_the_console(self):
        self.console.kill()

    def delete_a_file(self):
        kinds = ["checkpoints/best*", "checkpoints/state-*", "checkpoints/replay/*", "*.jsonl", "workers.json"]
        if paths := sorted(RUN.glob(self.rng.choice(kinds))):
            self.rng.choice(paths).unlink(missing_ok=True)
            self.lost_its_states |= not states()

    def play(self, on_ray):
        faults = [self.kill_the_command, self.interrupt, self.fill_the_disk, self.close_the_console, self.delete_a_file]
        rows = len(rows_of(RUN))
        self.wait_for(lambda: "run folder:" in LOG.read_text())
        if self.rng.random() < 0.8:  # the others meet their faults as they start
            self.wait_for(lambda: len(rows_of(RUN)) > rows)
        for fault in self.rng.sample(
            faults + [self.kill_a_worker, self.kill_the_trial] * on_ray, self.rng.randint(1, 3)
        ):
            time.sleep(self.rng.uniform(0, 1.5))
            print(" ", fault.__name__, flush=True)
            self.family()
            fault()
        self.wait_for(lambda: self.family() is None)
        ended = time.monotonic()
        while self.family():
            assert time.monotonic() < ended + 30, f"processes are left: {self.family()}"
            time.sleep(0.1)
        self.console.wait(PATIENCE_S)

    def check(self):
        import rlpipe

        code, told = self.process.returncode, summary() or {}
        print(f"  exit {code}, {told.get('status')}", flush=True)
        ended_at = (RUN / "summary.json").stat().st_mtime if told else time.time() + 1
        late = [signum for signum, sent_at in self.signals.items() if sent_at > ended_at or signum == signal.SIGKILL]
        if not any(code in (-signum, 128 + signum) for signum in late):
            expected = {0: "finished", 1: "failed"} | {128 + signum: "interrupted" for signum in self.signals}
            assert told.get("status") == expected.get(code, "no such exit status")
            assert code != 1 or (self.lost_its_states and "init_from" in told["reason"])
            assert "Traceback" not in LOG.read_text()
        for name in COUNTS:
            counts = [row[name] for row in rows_of(RUN)]
            assert counts == sorted(counts), name
        assert states() or self.lost_its_states or not any(row[COUNTS[1]] for row in rows_of(RUN))
        for which in ("best", "latest") if states() else ():
            assert rlpipe.load_policy(RUN, which).act(10) in (5, 6)


def main(seed, rounds):
    rng, arguments = random.Random(seed), None
    mount(64)
    Path("chaos_env.py").write_text(ENV)
    shutil.copy(Path(__file__).with_name("tiny_envs.py"), ".")
    algorithm = rng.choice(["apex_dqn", "r2d2 algorithm.sequence_length=4", "ppo"])
    for _ in range(rounds):
        on_ray = rng.random() < 0.4
        place = f"cluster={'local' if on_ray else 'inline'}"
        budget = f"stop.time_s={(rows_of(RUN) or [{TIME: 0}])[-1][TIME] + 6}"
        if states():
            arguments = ["resume", RUN, place, budget, "cluster.max_restarts=9"]
        else:
            shutil.rmtree(RUN, ignore_errors=True)
            logger = rng.choice(["none", "none", "wandb"])
            arguments = [*SETTINGS, place, "stop.time_s=6", f"run_dir={RUN}", f"logger={logger}"]
            arguments += f"algorithm={algorithm}".split()
        print(algorithm, place, flush=True)
        one = Round(rng, arguments)
        try:
            one.play(on_ray)
            one.check()
        except BaseException:
            print(LOG.read_text(), summary(), flush=True)
            raise
        finally:
            for member in one.family():
                member.kill()
            one.process.kill()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
