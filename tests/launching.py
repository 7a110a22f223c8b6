"""Running `rlpipe launch`, and the servers that stand in for clusters."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from running import COMMAND, PATIENCE_S, SMALL, rows_of, wait_until
from wandb_server import DEFAULT_HOST, KEY

AWKWARD = """a b  "c" 'd' $HOME $(id) `id` [e] {f} \\g é;&|"""
# Hydra's quotes, and its escape for a quote within them.
NOTE = "+env.kwargs.note='" + AWKWARD.replace("'", "\\'") + "'"
TINY = ["cluster.num_env_runners=1", "cluster.num_threads_per_learner=1", "cluster.num_gpus_per_learner=0", *SMALL]
OWN_ENV = ["env=gym", "env.id=my_env:Mine-v0", NOTE]
_MODULE = f"""
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

def make(note):
    assert note == {AWKWARD!r}, note
    return CartPoleEnv()

gymnasium.register("Mine-v0", make, max_episode_steps=50)
"""

# Stands in for ssh and rsync. It leads a forwarded port to the local head, and runs no command but the warden.
_SSH = """
import asyncio, json, os, shutil, subprocess, sys
from pathlib import Path

home, tool, words = Path.home(), Path(sys.argv[0]).name, sys.argv[1:]
with (home / "calls.jsonl").open("a") as calls:
    print(json.dumps([tool, *words]), file=calls)
if (home / "moved").exists() or ("ray start" in words[-1] and (home / "refuse").exists()):
    sys.exit(1)
if tool == "rsync" and os.path.isfile(words[-2]):
    shutil.copy(words[-2], home / f"sent-{Path(words[-1]).name}")
    if words[-1].endswith(":~/.netrc"):
        shutil.copy(words[-2], home / "head/.netrc")
if tool == "rsync" and words[-1].endswith("/orders/"):
    shutil.copytree(words[-2], home / "head/rlpipe/orders", dirs_exist_ok=True)
if "launch.warden" in words[-1] and "HEAD_PORT" in os.environ:
    # This machine's Ray is not the warden's to stop.
    command = words[-1].replace("ray stop", "true").replace(":8265", ":" + os.environ["HEAD_PORT"])
    env = os.environ | {"HOME": str(home / "head"), "RAY_AUTH_TOKEN": (home / "sent-auth_token").read_text()}
    subprocess.run(["sh", "-c", f"bash -c {command}"], env=env, check=True)

async def pipe(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.close()

async def forward(reader, writer):
    theirs = await asyncio.open_connection("127.0.0.1", int(os.environ["HEAD_PORT"]))
    await asyncio.gather(pipe(reader, theirs[1]), pipe(theirs[0], writer))

async def serve(port):
    await asyncio.start_server(forward, "127.0.0.1", port)
    while not (home / "moved").exists():
        await asyncio.sleep(0.2)
    os._exit(255)

if "-L" in words:
    asyncio.run(serve(int(words[words.index("-L") + 1].partition(":")[0])))
"""


def stand_in_for_ssh(monkeypatch):
    """The head's home is ~/head. The file ~/moved stands for an address that the firewall does not admit."""
    (tools := Path.home() / "bin").mkdir()
    (Path.home() / "head").mkdir()
    (Path.home() / "head/.bashrc").touch()
    for name in ("ssh", "rsync"):
        (tools / name).write_text(f"#!{sys.executable}\n{_SSH}")
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")


def write_own_env():
    """An environment that only the working directory knows, and that refuses a changed override."""
    Path("my_env.py").write_text(_MODULE)


def launch(*arguments, status=0, stdin=""):
    done = subprocess.run(
        [*COMMAND, "launch", *arguments], input=stdin, capture_output=True, text=True, timeout=2 * PATIENCE_S
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def job_of(folder):
    return json.loads(next(Path(folder).rglob("rlpipe-job.json")).read_text())


def text_below(folder):
    return "".join(path.read_text(errors="replace") for path in Path(folder).rglob("*") if path.is_file())


def log_in(server, kind, monkeypatch):
    """To wandb, on the launching machine. The proxy answers for every host, so nothing leaves loopback."""
    for name, value in (server.proxy | server.log_in(kind, Path.home())).items():
        monkeypatch.setenv(name, value)


def assert_online(server, kind, run_dir):
    assert server.hosts - {server.url.removeprefix("http://")} == (set() if kind == "self-hosted" else {DEFAULT_HOST})
    steps = "num_env_steps_sampled_lifetime"
    assert server.history[-1][steps] == rows_of(run_dir)[-1][steps]
    assert KEY not in text_below(run_dir)


def pod_variables(rayjob, secrets):
    """The head's, as a kubelet makes them."""
    (container,) = rayjob["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    variables = {}
    for entry in container["env"]:
        if "value" in entry:
            variables[entry["name"]] = entry["value"]
        elif (source := entry["valueFrom"]["secretKeyRef"])["name"] in secrets:
            variables[entry["name"]] = secrets[source["name"]][source["key"]]
    return variables


def require(condition, reason):
    """check.sh is there to run every check, so it may not skip one."""
    if not condition:
        (pytest.fail if os.environ.get("RLPIPE_LAUNCH_CHECKS") else pytest.skip)(f"{reason}; see tests/launch/check.sh")


def require_tools(*tools):
    for tool in tools:
        require(shutil.which(tool), f"needs {tool}")


def isolate(monkeypatch):
    """These servers listen widely or hand out real-looking addresses, so they run only where there is no network."""
    require([name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"], "needs a network of its own")
    (Path.home() / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the cloud's metadata address
    settings = {
        "PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
        "CHECKPOINT_DISABLE": "1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def _is_up(interface):
    import psutil

    return psutil.net_if_stats()[interface].isup


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listens(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True


@contextlib.contextmanager
def serving(command, *ports, env=None, cwd=None):
    """A server with its output in the home folder, once it listens on the ports."""
    log = Path.home() / f"{Path(command[0]).name}-{secrets.token_hex(2)}.log"
    options = {"env": os.environ | (env or {}), "cwd": cwd or Path.home(), "start_new_session": True}
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or all(map(listens, ports)))
            assert process.poll() is None, log.read_text()
            process.log = log
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            print(log.read_text()[-1500:])


@contextlib.contextmanager
def ray_head(token, *options, env=None):
    """Yields the port of its Jobs API."""
    port = free_port()
    command = ["ray", "start", "--head", "--block", "--disable-usage-stats", f"--dashboard-port={port}"]
    command += options or ["--num-cpus=4"]
    env = {"RAY_AUTH_TOKEN": token, "PYTHONUNBUFFERED": "1"} | (env or {})
    Path(env.get("HOME", Path.home()), "ray_bootstrap_config.yaml").write_text("{}")  # as in `isolate`
    for _ in range(3):  # on a busy machine, Ray gives up on its own agents
        with serving(command, env=env) as head:
            wait_until(lambda head=head: head.poll() is not None or "Ray runtime started" in head.log.read_text())
            if head.poll() is None:
                yield port
                return
    pytest.fail("Ray's head did not start")


@contextlib.contextmanager
def moto(monkeypatch):
    """AWS's APIs on this machine, with the bucket `results`."""
    import boto3

    port = free_port()
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "DEFAULT_REGION": "us-east-1"}
    for name, value in (settings | {"ACCESS_KEY_ID": "testing", "SECRET_ACCESS_KEY": "testing"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    with serving([sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"], port):
        session = boto3.Session()
        session.client("s3").create_bucket(Bucket="results")
        yield session
