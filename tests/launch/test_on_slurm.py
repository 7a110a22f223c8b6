"""A real Slurm, whose nodes are all this machine."""

import contextlib
import getpass
import json
import subprocess
from pathlib import Path

import psutil
import pytest
from launching import (
    OWN_ENV,
    TINY,
    assert_online,
    free_port,
    isolate,
    launch,
    log_in,
    require_tools,
    serving,
    text_below,
    write_own_env,
)
from running import rows_of, summary_of, wait_until
from wandb_server import KEY, LOGINS, wandb_server

pytestmark = pytest.mark.slow
ARGUMENTS = ["--yes", "--out=my launch", "cluster=slurm", *OWN_ENV, *TINY, "logger=none"]
RUN = Path("my launch/run")


@pytest.fixture(autouse=True)
def _slurm(monkeypatch):
    isolate(monkeypatch)
    require_tools("slurmctld", "slurmd", "sbatch")
    write_own_env()
    home, port, nodes = Path.home(), free_port(), {"one": free_port(), "two": free_port()}
    settings = f"""
        ClusterName=test SlurmctldHost=localhost SlurmctldPort={port} SlurmUser={getpass.getuser()}
        AuthType=auth/none CredType=cred/none ProctrackType=proctrack/linuxproc TaskPlugin=task/none
        SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides
        StateSaveLocation={home}/state SlurmdSpoolDir={home}/%n
        SlurmctldPidFile={home}/ctld.pid SlurmdPidFile={home}/%n.pid
    """.split()
    settings += [f"NodeName={name} NodeHostname=localhost Port={own} CPUs=4" for name, own in nodes.items()]
    (home / "slurm.conf").write_text("\n".join([*settings, "PartitionName=main Nodes=ALL Default=YES", ""]))
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    with contextlib.ExitStack() as servers:
        servers.enter_context(serving(["slurmctld", "-D"], port))
        for name, own in nodes.items():
            servers.enter_context(serving(["slurmd", "-D", "-N", name], own))
        wait_until(lambda: ask("sinfo", "--noheader", "--format=%T").split() == ["idle"])
        yield


def ask(*command):
    return subprocess.check_output(command, text=True)


def ray_processes():
    return [one for one in psutil.process_iter() if one.name() in ("raylet", "gcs_server") and one.status() != "zombie"]


def test_the_script_runs_to_a_finished_run():
    assert "launch.partition" in launch(*ARGUMENTS, "launch.partition=absent", status=2)
    printed = launch(*ARGUMENTS)
    assert "1 x (3 CPUs)" in printed
    assert summary_of(RUN)["status"] == "finished"
    assert "job: finished" in launch("status", "my launch")
    assert ray_processes() == []
    require_tools("shellcheck")
    ask("shellcheck", "my launch/job.sbatch")


@pytest.mark.parametrize("kind", LOGINS)
def test_the_job_goes_online(kind, monkeypatch):
    with wandb_server() as server:
        log_in(server, kind, monkeypatch)
        monkeypatch.setenv("SBATCH_EXPORT", "NONE")  # as some sites do
        printed = launch(*ARGUMENTS[:-1], "logger.videos=false")
        assert_online(server, kind, RUN)
    assert KEY not in printed + text_below("my launch")


def test_two_heads_share_a_machine():
    launch(*ARGUMENTS, "--out=first", "launch.name=first", "stop.env_steps=1e9", "--detach")
    wait_until(lambda: rows_of("first/run"))
    launch(*ARGUMENTS, "stop.env_steps=null", "stop.time_s=10")
    assert "job: running" in launch("status", "first")
    launch("down", "first")


def test_over_two_nodes_the_time_limit_saves_and_requeues_and_down_saves(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")  # or no node may join; the namespace leads nowhere
    launch(*ARGUMENTS, "launch.nodes.cpus=2", "stop.env_steps=1e9", "checkpoint.every_s=null", "--detach")
    job = Path("my launch/job-id").read_text()
    wait_until(lambda: any(row["num_updates_lifetime"] for row in rows_of(RUN)))
    assert len(ray_processes()) == 3  # the head's two, and the other node's
    assert json.loads((RUN / "workers.json").read_text())

    ask("scancel", "--batch", "--signal=USR1", job)  # as Slurm does near the limit
    wait_until(lambda: ask("squeue", "--noheader", "--format=%T").strip() == "PENDING")
    saved, rows = summary_of(RUN), len(rows_of(RUN))
    assert saved["status"] == "interrupted"
    ask("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm would hold it for two minutes
    wait_until(lambda: len(rows_of(RUN)) > rows + 1)
    assert rows_of(RUN)[rows]["num_updates_lifetime"] >= saved["metrics"]["num_updates_lifetime"] > 0

    launch("down", "my launch")
    assert summary_of(RUN)["status"] == "interrupted"
    assert summary_of(RUN)["metrics"]["num_updates_lifetime"] > saved["metrics"]["num_updates_lifetime"]
    assert "job: stopped" in launch("status", "my launch")
