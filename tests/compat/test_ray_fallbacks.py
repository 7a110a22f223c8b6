"""A run on a Ray that lacks a private name. Ray needs its own names, so it is rlpipe that asks for wrong ones."""

import subprocess
import sys

import pytest
import ray
from running import PATIENCE_S, SMALL, summary_of

from rlpipe import RunError
from rlpipe.compat.ray_local import EXTRAS, FORKS, GUARDS, local_ray

SCRIPT = """
from rlpipe.cli.main import main
from rlpipe.compat import forks, ray_local

def lose(table, name):
    table[name + "_renamed"] = table.pop(name)

{}
main()
"""
LOSSES = {name: f"lose(ray_local.EXTRAS[{name!r}], {list(names)[-1]!r})" for name, names in EXTRAS.items()}


def run(loss):
    command = [sys.executable, "-c", SCRIPT.format(loss), *SMALL, "stop.env_steps=500", "logger=none", "run_dir=run"]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)


def assert_trains_without(names, loss):
    done = run(loss)
    assert done.returncode == 0, done.stderr
    warnings = [line for line in done.stderr.splitlines() if "workers share" not in line]
    assert sorted(line.partition(", which")[0] for line in warnings) == [
        f"warning: going on without {name}" for name in sorted(names)
    ]
    assert summary_of("run")["metrics"]["num_updates_lifetime"] > 0


@pytest.mark.slow
def test_a_run_trains_and_warns_without_the_fork_server_and_the_other_extras():
    others = [loss for name, loss in LOSSES.items() if name != FORKS]
    assert_trains_without(LOSSES, "\n".join([*others, "forks._WORKER += '_renamed'"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_a_run_trains_and_warns_without_each_extra(name):
    assert_trains_without([name], LOSSES[name])


@pytest.mark.parametrize("name", GUARDS)
def test_a_ray_that_cannot_be_kept_off_the_network_is_not_started(name, monkeypatch):
    # Beside the real one, which stays in force whatever this test finds.
    monkeypatch.setitem(GUARDS, f"{name}_renamed", GUARDS[name])
    with (
        pytest.raises(RunError, match=rf"(?s)off the network.*{name.split('.')[-1]}_renamed.*cluster=inline"),
        local_ray(1, 0),
    ):
        pytest.fail("Ray was started")
    assert not ray.is_initialized()
