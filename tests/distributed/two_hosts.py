"""Runs on two hosts, each a network namespace, that share no run folder. test_two_hosts.py starts it in the first."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import stuck
import tiny_envs
from running import COMMAND, PATIENCE_S, SMALL, rows_of, started, wait_until

import rlpipe

HEAD, OTHER = "192.0.2.1", "192.0.2.2"  # reserved for documentation
RAY = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
RAY += ["--object-store-memory=100000000"]
RUN = [
    *(*SMALL, "env=gym", "env.id=maze:Troubled-v0", "+env.kwargs.delay=0.001", "logger=none", "run_dir=run"),
    *("cluster=existing", f"cluster.address={HEAD}:6379", "stop.env_steps=null", "checkpoint.every_s=3"),
    "evaluation.every_env_steps=2000",
]


def sh(command):
    subprocess.run(command, shell=True, check=True)


def last(key):
    return (rows_of("run") or [{}])[-1].get(key) or 0


@contextlib.contextmanager
def other_host(cpus, number):
    """Leaving the block kills all its processes at once."""
    link = f"link{number}"
    script = f"""
        mount -t tmpfs none '{Path.cwd()}' && mount -t tmpfs none $RAY_TMPDIR && cd / && hostname other
        until ip addr add {OTHER}/24 dev peer{number} 2>/dev/null; do sleep 0.1; done
        ip link set lo up && ip link set peer{number} up && exec "$@" """
    ray = [*RAY, f"--address={HEAD}:6379", f"--node-ip-address={OTHER}", f"--num-cpus={cpus}"]
    apart = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with subprocess.Popen([*apart, "sh", "-c", script, "sh", *ray], stdout=subprocess.DEVNULL) as host:
        try:
            wait_until(lambda: Path(f"/proc/{host.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
            sh(f"ip link add {link} type veth peer name peer{number} address 02:00:00:00:00:02 netns {host.pid}")
            sh(f"ip link set {link} master switch up")
            yield link
        finally:
            host.kill()


class Run:
    def __init__(self, process):
        self.process = process

    def wait_for(self, condition):
        wait_until(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.process.communicate()

    def learns(self):
        goal = last("num_updates_lifetime") + 100
        self.wait_for(lambda: last("num_updates_lifetime") > goal)

    def finish(self):
        self.learns()
        self.wait_for(lambda: last("evaluation/episode_return_mean") == 3)
        self.process.send_signal(signal.SIGTERM)
        _, err = self.process.communicate(timeout=PATIENCE_S)
        assert self.process.returncode == 128 + signal.SIGTERM, err
        assert rlpipe.load_policy("run", "latest").act(10) == 6
        print(err)
        return err


def hosts_of(role):
    return [w["node"] == "other" for w in json.loads(Path("run/workers.json").read_text()) if w["role"] == role]


def runners_come_and_go():
    """The head holds the learner, the evaluator and one runner. Two more wait for a host."""
    with started(*RUN, "cluster.num_env_runners=3") as (process, _):
        run = Run(process)
        run.learns()
        assert last("env_runners/num_healthy") == 1
        with other_host(2, 1):
            run.wait_for(lambda: last("env_runners/num_healthy") == 3)
            assert sorted(hosts_of("env_runner")) == [False, True, True]
        run.wait_for(lambda: last("env_runners/num_healthy") == 1)
        run.learns()
        with other_host(2, 2):
            run.wait_for(lambda: last("env_runners/num_healthy") == 3)
            run.finish()


def learners_survive_a_cut_link_and_a_lost_host():
    """Each host has room for one learner of two threads."""
    learners = ["cluster.num_learners=2", "cluster.num_threads_per_learner=2", "cluster.num_env_runners=2"]
    with contextlib.ExitStack() as first_host:
        link = first_host.enter_context(other_host(4, 1))
        with started(*RUN, *learners) as (process, _):
            run = Run(process)
            run.learns()
            assert any(hosts_of("learner") + hosts_of("env_runner"))
            print("learners on the other host:", hosts_of("learner"))
            sh(f"ip link set {link} nomaster")
            time.sleep(20)
            sh(f"ip link set {link} master switch")
            run.learns()
            print("restarts after the cut:", last("learners/num_restarts"), last("env_runners/num_restarts"))
            first_host.close()
            with other_host(4, 2):
                run.wait_for(lambda: last("learners/num_restarts") > 0)
                err = run.finish()
    assert "leave out the replay" not in err and "refill" not in err


def a_replay_is_saved_from_the_other_host_and_loaded_on_both():
    """Only the other host has room for a learner of four threads, and only the head has the run folder."""

    def ended(*words):
        done = subprocess.run([*COMMAND, *words], capture_output=True, text=True, timeout=PATIENCE_S)
        assert done.returncode == 0 and "replay" not in done.stderr, done.stderr
        return last("replay/size"), last("num_env_steps_sampled_lifetime")

    with other_host(4, 1):
        with started(*RUN, "cluster.num_threads_per_learner=4", "cluster.num_env_runners=1") as (process, _):
            run = Run(process)
            run.wait_for(lambda: last("num_env_steps_sampled_lifetime") > 300)
            assert hosts_of("learner") == [True]
            process.terminate()
            assert "replay" not in process.communicate(timeout=PATIENCE_S)[1]
        size, steps = last("replay/size"), last("num_env_steps_sampled_lifetime")
        assert ended("resume", "run", f"stop.env_steps={steps + 1}")[0] >= size > 300
    assert ended("resume", "run", "cluster=inline", f"stop.env_steps={steps + 100}")[0] >= size


def a_hang_on_the_other_host_is_located():
    """The learner fills the head, so the runner lives on the other host."""
    shutil.copy(stuck.__file__, "stuck.py")
    hang = ["env.id=null", "env._target_=stuck.Stuck", "~env.kwargs.delay", "cluster.timeout_s=8"]
    hang += ["+env.kwargs={where:step,how:spin,worker:1}", "cluster.num_threads_per_learner=2"]
    hang += ["env.max_copies=null"]  # or the check of two copies would hang first, on the head
    with other_host(2, 1), started(*RUN, *hang) as (process, _):
        for line in process.stderr:
            print(line, end="")
            if "in the environment's step (stuck.py:" in line:
                return
    raise AssertionError("the run has ended without naming the place")


if __name__ == "__main__":
    shutil.copy(tiny_envs.__file__, "maze.py")
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    os.environ |= {"RAY_raylet_start_wait_time_s": str(PATIENCE_S)}
    sh("ip link set lo up && ip link add switch address 02:00:00:00:00:01 type bridge")
    sh(f"ip addr add {HEAD}/24 dev switch && ip link set switch up")
    head = [*RAY, "--head", f"--node-ip-address={HEAD}", "--num-cpus=3", "--include-dashboard=false"]
    with Path("head.log").open("w") as log:
        subprocess.Popen(head, stdout=log, env=os.environ | {"PYTHONUNBUFFERED": "1"})  # ends with this namespace
    wait_until(lambda: "Ray runtime started" in Path("head.log").read_text())
    globals()[sys.argv[1]]()
