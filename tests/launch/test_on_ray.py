"""The Jobs API of a real Ray head, alone and behind moto."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from launching import OWN_ENV, TINY, isolate, launch, moto, ray_head, text_below, write_own_env
from running import PATIENCE_S, rows_of, started, summary_of, wait_until

pytestmark = pytest.mark.slow
TOKEN = "f00d" * 16

# Stands in for ssh and rsync. It runs nothing, and leads a forwarded port to the local head.
RECORDER = """
import asyncio, json, os, shutil, sys
from pathlib import Path

home, tool, words = Path.home(), Path(sys.argv[0]).name, sys.argv[1:]
with (home / "calls.jsonl").open("a") as calls:
    print(json.dumps([tool, *words]), file=calls)
if "ray start" in words[-1] and (home / "refuse").exists():
    sys.exit(1)
if tool == "rsync" and os.path.isfile(words[-2]):
    shutil.copy(words[-2], home / f"sent-{Path(words[-1]).name}")

async def pipe(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.close()

async def forward(reader, writer):
    theirs = await asyncio.open_connection("127.0.0.1", int(os.environ["HEAD_PORT"]))
    await asyncio.gather(pipe(reader, theirs[1]), pipe(theirs[0], writer))

async def serve(port):
    await (await asyncio.start_server(forward, "127.0.0.1", port)).serve_forever()

if "-L" in words:
    asyncio.run(serve(int(words[words.index("-L") + 1].partition(":")[0])))
"""


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    isolate(monkeypatch)
    write_own_env()


@pytest.fixture
def aws(monkeypatch):
    (tools := Path.home() / "bin").mkdir()
    for name in ("ssh", "rsync"):
        (tools / name).write_text(f"#!{sys.executable}\n{RECORDER}")
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    with moto(monkeypatch) as session:
        image = session.client("ec2").describe_images(Owners=["amazon"])["Images"][0]["ImageId"]
        overrides = ["cluster=aws", "launch.bucket=results", "launch.ssh_cidr=198.51.100.7/32", "launch.name=trial-1"]
        yield session, ["--out=out", *overrides, f"launch.image={image}"]


def instances(session):
    return [one for batch in session.client("ec2").describe_instances()["Reservations"] for one in batch["Instances"]]


def assert_nothing_is_left(session):
    assert {one["State"]["Name"] for one in instances(session)} == {"terminated"}
    assert {group["GroupName"] for group in session.client("ec2").describe_security_groups()["SecurityGroups"]} == {
        "default"
    }
    assert session.client("iam").list_roles()["Roles"] == []


def test_aws_from_ray_up_to_fetched_results(aws, monkeypatch):
    session, arguments = aws
    Path("out").mkdir()
    Path("out/token").write_text(TOKEN)  # the local head has to know it beforehand
    with ray_head(TOKEN) as port:
        monkeypatch.setenv("HEAD_PORT", str(port))
        monkeypatch.setenv("WANDB_API_KEY", "the-wandb-key")
        printed = launch(*arguments, *OWN_ENV, *TINY, "--keep", stdin="y\n")
        assert "c6i.4xlarge spot" in printed.partition("start it?")[0]
        assert summary_of("out/results")["status"] == "finished"
        assert "job: finished\ncluster: up" in launch("status", "out")
        assert "run folder" in launch("logs", "out")

        (head,) = instances(session)
        assert (head["InstanceType"], head["State"]["Name"]) == ("m6i.xlarge", "running")
        assert head["IamInstanceProfile"]["Arn"].endswith("/trial-1-head")
        ids = [group["GroupId"] for group in head["SecurityGroups"]]
        (firewall,) = session.client("ec2").describe_security_groups(GroupIds=ids)["SecurityGroups"]
        ranges = [(rule["ToPort"], ip["CidrIp"]) for rule in firewall["IpPermissions"] for ip in rule["IpRanges"]]
        assert ranges == [(22, "198.51.100.7/32")]
        calls = (Path.home() / "calls.jsonl").read_text()
        assert "RAY_AUTH_MODE=token" in calls
        assert (Path.home() / "sent-auth_token").read_text() == TOKEN
        assert "password the-wandb-key" in (Path.home() / "sent-.netrc").read_text()
        assert "the-wandb-key" not in calls + printed + text_below("out")
        assert TOKEN not in calls + printed + Path("out/launch.log").read_text()
        assert "exists there already" in launch(*arguments, "--out=other", "--yes", status=2)

        launch("down", "out")
    assert "No nodes remaining" in Path("out/launch.log").read_text()  # `ray down` itself succeeded
    assert_nothing_is_left(session)
    assert "cluster: none" in launch("status", "out")
    launch("fetch", "out", "--out=again")
    assert summary_of("again")["status"] == "finished"
    assert "already holds a run" in launch(*arguments, "--out=other", "--yes", status=2)


def test_aws_creates_nothing_unasked_and_removes_a_cluster_that_failed_to_start(aws):
    session, arguments = aws
    unknown = ["launch.runners.instance_type=c99.large", "launch.runners.cpus=2"]
    assert "launch.runners.instance_type" in launch(*arguments, *unknown, "--yes", status=2)
    assert "Create the bucket absent" in launch(*arguments, "launch.bucket=absent", "--yes", status=2)
    assert "Add --yes" in launch(*arguments, status=2)
    assert "nothing was started" in launch(*arguments, stdin="n\n", status=1)
    assert instances(session) == session.client("cloudformation").describe_stacks()["Stacks"] == []

    (Path.home() / "refuse").touch()
    assert "ray up failed" in launch(*arguments, "--yes", status=1)
    assert_nothing_is_left(session)


def test_a_killed_job_resumes_and_an_interrupted_one_saves(monkeypatch):
    run_dir = Path("run").absolute()
    with ray_head(TOKEN) as port:
        arguments = ["--yes", "--out=out", f"--address=http://127.0.0.1:{port}", "cluster=existing", *OWN_ENV, *TINY]
        arguments += [f"run_dir={run_dir}", "stop.env_steps=1e9", "checkpoint.every_s=1", "logger=none"]
        monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
        assert "refused the token" in launch(*arguments, status=2)
        monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
        with started("launch", *arguments, "+launch.max_restarts=1") as (process, _):
            wait_until(lambda: process.poll() is not None or len(rows_of(run_dir)) > 2)
            (driver,) = [
                one
                for one in psutil.Process().children(recursive=True)
                if one.status() != "zombie" and one.cmdline()[1:4] == ["-m", "rlpipe", "cluster=existing"]
            ]
            first = Path("out/job-id").read_text()
            driver.kill()
            wait_until(lambda: process.poll() is not None or Path("out/job-id").read_text() != first)
            before = len(rows_of(run_dir))
            wait_until(lambda: process.poll() is not None or len(rows_of(run_dir)) > before + 2)
            os.killpg(process.pid, signal.SIGINT)
            printed = "".join(process.communicate(timeout=PATIENCE_S))
    assert process.returncode == 130, printed
    assert "starting it again" in printed
    assert summary_of(run_dir)["status"] == "interrupted"


def test_a_sweep_runs_through_the_jobs_api(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    with ray_head(TOKEN, "--num-cpus=6") as port:
        arguments = ["--yes", f"--address=http://127.0.0.1:{port}", "cluster=existing", *OWN_ENV, *TINY, "logger=none"]
        launch("-m", *arguments, "seed=0,1", f"run_dir={Path('sweep').absolute()}")
    assert [summary_of(path.parent)["status"] for path in Path("sweep").glob("*/config.yaml")] == ["finished"] * 2


def test_the_job_scales_up_the_rendered_node_types(monkeypatch):
    from ray.autoscaler._private.util import prepare_config

    sizes = [*TINY, "cluster.num_env_runners=3", "cluster.min_env_runners=1", "logger=none"]
    launch("--dry-run", "--out=aws", "cluster=aws", "launch.runners.instance_type=c6i.large", *sizes)
    config = prepare_config(yaml.safe_load(Path("aws/cluster.yaml").read_text()))  # as `ray up` does
    assert config["available_node_types"]["runners"]["max_workers"] == 3  # of 2 CPUs each, for 5 workers
    module = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    config["provider"] = {"type": "external", "module": module, "use_node_id_as_ip": True}
    config["provider"] |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    config["available_node_types"]["ray.head.default"] = config["available_node_types"].pop("head")
    config |= {"head_node_type": "ray.head.default", "file_mounts": {}}
    Path("fake.yaml").write_text(json.dumps(config))

    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    env = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "0", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    options, run_dir = ["--num-cpus=0", f"--autoscaling-config={Path('fake.yaml').absolute()}"], Path("run").absolute()
    with ray_head(TOKEN, *options, env=env) as port:
        arguments = ["--yes", "--out=out", f"--address=http://127.0.0.1:{port}", "cluster=existing", *OWN_ENV, *sizes]
        launch(*arguments, f"run_dir={run_dir}", "stop.env_steps=1e9", "--detach")
        wait_until(lambda: any(row["env_runners/num_healthy"] == 3 for row in rows_of(run_dir)))
        launch("down", "out")
    assert summary_of(run_dir)["status"] == "interrupted"
