"""The exit status agrees with the summary, counts never go back, policies load and no process is left."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import chaos
import pytest
from running import PATIENCE_S, SMALL

SLOW_SEEDS = int(os.environ.get("RLPIPE_FAULT_ROUNDS", 20)) // 5

pytestmark = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run([*chaos.NAMESPACE, "true"]).returncode != 0,
    reason="needs the right to create a mount namespace, for a small disk",
)


@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 2), *(pytest.param(1 + seed, 5, marks=pytest.mark.slow) for seed in range(SLOW_SEEDS))]
)
def test_random_faults(seed, rounds):
    command = [*chaos.NAMESPACE, sys.executable, chaos.__file__, str(seed), str(rounds)]
    subprocess.run(command, check=True, timeout=rounds * PATIENCE_S)


ON_A_SMALL_DISK = f"""
import contextlib, sys, time, chaos, rlpipe
from running import rows_of
from rlpipe.store.checkpoints import load_checkpoint

SETTINGS = [*{SMALL}, "cluster=inline", "logger=none", "run_dir=disk/run"]
"""


def on_a_small_disk(script):
    path = os.pathsep.join([str(Path(chaos.__file__).parent), os.environ.get("PYTHONPATH", "")])
    command = [*chaos.NAMESPACE, sys.executable, "-c", ON_A_SMALL_DISK + script]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def test_a_disk_with_no_room_for_the_replay_keeps_the_state():
    err = on_a_small_disk("""
chaos.mount(1)
rlpipe.train([*SETTINGS, "stop.env_steps=3000", "env=gym", "env._target_=small.LooseBounds", "checkpoint.every_s=0.2"])
state = load_checkpoint("disk/run", "latest").snapshot
assert state.counters.env_steps >= 3000 and "files" not in state.parts[0]
""")
    assert err.count("saved without its replay (No space left on device)") == 1


def test_a_disk_that_is_full_for_a_while_loses_no_row_and_no_best_policy():
    err = on_a_small_disk("""
class Filling(rlpipe.Callback):
    steps, full = [], contextlib.ExitStack()

    def on_evaluation(self, run, evaluation):
        self.steps.append(evaluation.env_steps)
        if len(self.steps) == 1:
            self.full.enter_context(chaos.full_disk())
        if len(self.steps) == 12:
            self.full.close()

chaos.mount(4)
often = ["evaluation.every_env_steps=100", "checkpoint.every_s=0.01", "checkpoint.snapshot_every_env_steps=500"]
result = rlpipe.train([*SETTINGS, *often], callbacks=[Filling()])
assert [row["env_steps"] for row in rows_of("disk/run", "evaluations")] == Filling.steps
assert {row["evaluation/env_steps"] for row in rows_of("disk/run")} - {None} == set(Filling.steps)
assert load_checkpoint("disk/run").mean == result.metrics["evaluation/best_return_mean"]
assert load_checkpoint("disk/run", 500).snapshot.counters.env_steps < 700
assert rlpipe.resume("disk/run", ["stop.env_steps=1600"]).metrics["replay/size"] >= 1600
""")
    assert "No space left on device; training goes on" in err
