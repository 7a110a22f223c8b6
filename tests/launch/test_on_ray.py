"""The Jobs API of a real Ray head, alone and behind moto."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from launching import (
    OWN_ENV,
    TINY,
    assert_online,
    isolate,
    launch,
    log_in,
    moto,
    ray_head,
    stand_in_for_ssh,
    text_below,
    write_own_env,
)
from running import PATIENCE_S, rows_of, started, summary_of, wait_until
from wandb_server import KEY, wandb_server

from rlpipe.launch import lifecycle
from rlpipe.launch.plan import Plan

pytestmark = pytest.mark.slow
TOKEN = "f00d" * 16


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    isolate(monkeypatch)
    write_own_env()


@pytest.fixture
def aws(monkeypatch):
    stand_in_for_ssh(monkeypatch)
    with moto(monkeypatch) as session:
        image = session.client("ec2").describe_images(Owners=["amazon"])["Images"][0]["ImageId"]
        overrides = ["cluster=aws", "launch.bucket=results", "launch.ssh_cidr=198.51.100.7/32", "launch.name=trial-1"]
        yield session, ["--out=out", *overrides, f"launch.image={image}"]
        for process in psutil.process_iter(["cmdline", "environ"]):
            is_on_the_head = (process.info["environ"] or {}).get("HOME") == str(Path.home() / "head")
            if is_on_the_head and "rlpipe.launch.warden" in " ".join(process.info["cmdline"]):
                process.kill()


@contextlib.contextmanager
def cloud_head(monkeypatch, env=None):
    """The Ray that the tunnel and the warden reach."""
    Path("out").mkdir()
    Path("out/token").write_text(TOKEN)  # the local head has to know it beforehand
    with ray_head(TOKEN, env=(env or {}) | {"HOME": str(Path.home() / "head")}) as port:
        monkeypatch.setenv("HEAD_PORT", str(port))
        yield


def instances(session):
    return [one for batch in session.client("ec2").describe_instances()["Reservations"] for one in batch["Instances"]]


def assert_nothing_is_left(session):
    assert {one["State"]["Name"] for one in instances(session)} == {"terminated"}
    assert {group["GroupName"] for group in session.client("ec2").describe_security_groups()["SecurityGroups"]} == {
        "default"
    }
    assert session.client("iam").list_roles()["Roles"] == []
    assert session.client("ec2").describe_key_pairs()["KeyPairs"] == []
    assert not [*Path("out").glob("ssh-key*"), *Path("out").glob("token"), *Path.home().glob(".ssh/*")]


def test_aws_from_ray_up_to_fetched_results(aws, monkeypatch):
    session, arguments = aws
    with wandb_server() as wandb, cloud_head(monkeypatch, wandb.proxy):
        log_in(wandb, "self-hosted", monkeypatch)
        printed = launch(*arguments, *OWN_ENV, *TINY, "logger.videos=false", "--keep", stdin="y\n")
        assert_online(wandb, "self-hosted", "out/results")
        assert "c6i.4xlarge spot" in printed.partition("start it?")[0]
        assert summary_of("out/results")["status"] == "finished"
        assert "job: finished\ncluster: up" in launch("status", "out")
        assert "run folder" in (output := launch("logs", "out"))
        assert output == Path("out/followed.log").read_text()

        (head,) = instances(session)
        assert (head["InstanceType"], head["State"]["Name"]) == ("m6i.xlarge", "running")
        assert head["IamInstanceProfile"]["Arn"].endswith("/trial-1-head")
        ids = [group["GroupId"] for group in head["SecurityGroups"]]
        (firewall,) = session.client("ec2").describe_security_groups(GroupIds=ids)["SecurityGroups"]
        ranges = [(rule["ToPort"], ip["CidrIp"]) for rule in firewall["IpPermissions"] for ip in rule["IpRanges"]]
        assert ranges == [(22, "198.51.100.7/32")]
        boot = session.client("ec2").describe_instance_attribute(InstanceId=head["InstanceId"], Attribute="userData")
        boot = yaml.safe_load(base64.b64decode(boot["UserData"]["Value"]))
        assert boot["ssh_authorized_keys"] == [Path("out/ssh-key.pub").read_text().strip()]
        calls = (Path.home() / "calls.jsonl").read_text()
        assert "RAY_AUTH_MODE=token" in calls
        assert (Path.home() / "sent-auth_token").read_text() == TOKEN
        assert KEY not in calls + printed + text_below("out")
        assert TOKEN not in calls + printed + Path("out/launch.log").read_text()
        assert "exists there already" in launch(*arguments, "--out=other", "--yes", status=2)

        launch("down", "out")
    assert_nothing_is_left(session)
    assert "cluster: none" in launch("status", "out")
    launch("fetch", "out", "--out=again")
    assert summary_of("again")["status"] == "finished"
    assert "already holds a run" in launch(*arguments, "--out=other", "--yes", status=2)


# The env runners fail unless both kinds of variable reach them.
NEEDS_VARIABLES = """
import os, gymnasium

def make(token):
    assert token.split("-") == ["s3cr3t", "value"]
    assert "AT_HOME" in os.environ or os.environ["HEADER"] == f"Bearer {token}"
    return gymnasium.make("CartPole-v1")
"""


def test_aws_ends_itself_when_nobody_follows(aws, monkeypatch):
    session, arguments = aws
    Path("needs.py").write_text(NEEDS_VARIABLES)
    own = ["env=gym", "env._target_=needs.make", "+env.kwargs.token=${oc.env:SIM}"]
    with cloud_head(monkeypatch):
        monkeypatch.setenv("SIM", "s3cr3t-value")  # which the head, started before, does not have
        monkeypatch.setenv("AT_HOME", "1")
        own.append("+launch.env.HEADER='Bearer ${oc.env:SIM}'")
        printed = launch(*arguments, *own, *TINY, "logger=none", "--yes", "--detach")
        tags = [{"Key": "ray-cluster-name", "Value": "trial-1"}, {"Key": "ray-node-type", "Value": "worker"}]
        session.client("ec2").run_instances(
            ImageId=instances(session)[0]["ImageId"],
            MinCount=1,
            MaxCount=1,
            TagSpecifications=[{"ResourceType": "instance", "Tags": tags}],
        )
        iam = session.client("iam")
        wait_until(lambda: "has ended" in (Path.home() / "head/rlpipe/warden.log").read_text())
        wait_until(lambda: not iam.list_role_policies(RoleName="trial-1-head")["PolicyNames"])
        assert [one["State"]["Name"] for one in instances(session)] == ["terminated"] * 2
        assert iam.list_role_policies(RoleName="trial-1-worker")["PolicyNames"] == []
        (job_log,) = Path("/tmp/ray").glob(f"session_2*/logs/job-driver-{Path('out/job-id').read_text()}.log")
        rays_own = text_below(job_log.parent)
    assert "job: finished\ncluster: its head has ended" in launch("status", "out")
    assert "run folder" in (output := launch("logs", "out"))
    launch("fetch", "out")
    assert summary_of("out/results")["status"] == "finished"
    assert "s3cr3t-value" not in printed + output + rays_own + text_below("out")
    launch("down", "out")
    assert_nothing_is_left(session)


def test_aws_follows_and_saves_a_job_from_another_address(aws, monkeypatch):
    session, arguments = aws
    arguments += [*OWN_ENV, *TINY, "logger=none", "stop.env_steps=1e9", "checkpoint.every_s=null", "--yes"]
    on_the_head = Path.home() / "head/rlpipe/outputs/remote/results/trial-1"
    with cloud_head(monkeypatch), started("launch", *arguments) as (process, _):
        wait_until(lambda: process.poll() is not None or rows_of(on_the_head))
        (Path.home() / "moved").touch()
        wait_until(lambda: process.poll() is not None or "through the bucket" in Path("out/last-state").read_text())
        before = len(rows_of(on_the_head))
        wait_until(lambda: len(rows_of(on_the_head)) > before)
        os.killpg(process.pid, signal.SIGINT)
        printed = "".join(process.communicate(timeout=2 * PATIENCE_S))
    assert process.returncode == 130, printed
    assert summary_of("out/results")["status"] == "interrupted"
    assert len(rows_of("out/results")) > before
    assert_nothing_is_left(session)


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


def autoscaling_head(config):
    """The head of a rendered cluster file, with the autoscaler that `ray up` starts, and nodes that are processes."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
    from ray.autoscaler._private.util import prepare_config

    config = prepare_config(config)  # as `ray up` does
    # As options: the nodes would inherit the variable that `ray up` sets, and offer the same.
    own = dict(config["available_node_types"]["head"]["resources"])
    offered = [f"--num-cpus={own.pop('CPU')}", f"--num-gpus={own.pop('GPU')}", f"--resources={json.dumps(own)}"]
    module = "fake_nodes.Provider"
    config["provider"] = {"type": "external", "module": module, "use_node_id_as_ip": True}
    config["provider"] |= {"disable_node_updaters": True, "disable_launch_config_check": True, "launch_multiple": True}
    config["available_node_types"]["ray.head.default"] = config["available_node_types"].pop("head")
    config |= {"head_node_type": "ray.head.default", "file_mounts": {}}
    config["auth"].pop("ssh_private_key")  # a dry run makes no key, and `ray up` would have copied it to the head
    Path("fake.yaml").write_text(json.dumps(config))
    env = {
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "PYTHONPATH": str(Path(__file__).parents[1]),  # where the autoscaler finds the provider
    }
    env |= {"RAY_NODE_TYPE_NAME": "ray.head.default", "RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    return ray_head(TOKEN, f"--autoscaling-config={Path('fake.yaml').absolute()}", *offered, env=env)


def test_the_job_scales_up_the_rendered_node_types(monkeypatch):
    sizes = [*TINY, "cluster.num_env_runners=3", "cluster.min_env_runners=1", "logger=none"]
    launch("--dry-run", "--out=aws", "cluster=aws", "launch.runners.instance_type=c6i.large", *sizes)
    config, run_dir = yaml.safe_load(Path("aws/cluster.yaml").read_text()), Path("run").absolute()
    assert config["available_node_types"]["runners"]["max_workers"] == 3  # of 2 CPUs each, for 5 workers
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    with autoscaling_head(config) as port:
        arguments = ["--yes", "--out=out", f"--address=http://127.0.0.1:{port}", "cluster=existing", *OWN_ENV, *sizes]
        launch(*arguments, f"run_dir={run_dir}", "stop.env_steps=1e9", "--detach")
        wait_until(lambda: any(row["env_runners/num_healthy"] == 3 for row in rows_of(run_dir)))
        workers = json.loads((run_dir / "workers.json").read_text())
        folders = {Path(f"/proc/{worker['pid']}/cwd").readlink() for worker in workers}
        assert all(folder.is_dir() for folder in folders), "a new node has deleted another's working directory"
        launch("down", "out")
    assert summary_of(run_dir)["status"] == "interrupted"


# One trial ends while another's env runners wait for spot machines. The next trial's learner must still find room.
NEXT_TRIAL = """
import time, ray
from rlpipe.config.compose import compose
from rlpipe.spec import resources
from rlpipe.spec.config import ClusterConfig
from rlpipe.runtime.ray.placement import spawn

class Worker:
    def ping(self): ...

def place_learner():
    group = ray.util.placement_group(resources.reservations(cluster, ray.cluster_resources())[:2])
    assert group.wait(60), "no room for the learner"
    return group

ray.init("auto")
cluster = ClusterConfig(**compose(["cluster=aws", "cluster.num_threads_per_learner=2"])[0]["cluster"])
ray.util.remove_placement_group(place_learner())
runners = [spawn(Worker, 0, resources.runner(cluster).bundle()) for _ in range(5)]
ray.wait([runner.ping.remote() for runner in runners], num_returns=int(ray.cluster_resources()["CPU"]))
place_learner()
"""


def test_waiting_env_runners_leave_a_gpu_node_room_for_its_learner(monkeypatch):
    sizes = ["launch.learners.instance_type=g5.xlarge", "cluster.num_threads_per_learner=2"]
    launch("--dry-run", "--out=aws", "cluster=aws", *sizes)
    config = yaml.safe_load(Path("aws/cluster.yaml").read_text())
    config["available_node_types"]["runners"]["max_workers"] = 0  # there is no spot machine to be had
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    with autoscaling_head(config):
        subprocess.run([sys.executable, "-c", NEXT_TRIAL], check=True, timeout=PATIENCE_S)


def test_a_running_jobs_output_is_streamed(monkeypatch):
    from ray.job_submission import JobSubmissionClient

    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    with ray_head(TOKEN) as port:
        address, go = f"http://127.0.0.1:{port}", Path("go").absolute()
        client = JobSubmissionClient(address)
        script = f"seq 50000; until [ -e {go} ]; do sleep 0.1; done; echo é"
        Path("job-id").write_text(client.submit_job(entrypoint=script))
        plan = Plan(name="a", settings={"target": "existing"}, groups=[], run_dir="run", arguments=[], work_dir=".")
        target = lifecycle.open_target(plan.model_copy(update={"address": address}), Path())
        fetched, pieces, fetch = [], [], JobSubmissionClient.get_job_logs
        monkeypatch.setattr(JobSubmissionClient, "get_job_logs", lambda *these: fetched.append(1) or fetch(*these))
        wait_until(lambda: pieces.append(target.new_output(ended=False)) or pieces[-1].endswith("\n50000\n"))
        target.close()  # the next stream starts from the first line
        assert target.new_output(ended=False) == ""
        assert not fetched
        go.touch()
        wait_until(lambda: not target.state().live)
        assert "".join(pieces) + target.new_output(ended=True) == target.log()
        Path("job-id").write_text("forgotten")
        assert target.state().phase == "lost"
