import base64
import io
import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from launching import AWKWARD, OWN_ENV, job_of, text_below, write_own_env
from wandb_server import KEY

from rlpipe.cli.commands.launch import main
from rlpipe.config.compose import compose
from rlpipe.launch.target import read_template
from rlpipe.spec.errors import ConfigError

LARGE = ["cluster.num_env_runners=200", "cluster.num_learners=4", "cluster.num_gpus_per_learner=1"]
IDENTITY = {"aws": "IamInstanceProfile", "gcp": "serviceAccounts"}
AWS = ["cluster=aws", "launch.bucket=results", "launch.ssh_cidr=198.51.100.7/32"]


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def dry_run(*arguments):
    main(["--dry-run", "--out", "out", *arguments])


def load(name):
    return yaml.safe_load(Path("out", name).read_text())


@pytest.mark.parametrize("target", ["aws", "gcp", "kubernetes", "slurm"])
def test_the_remote_job_is_the_one_that_was_asked_for(target, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("PATH", "")  # no tool is needed
    write_own_env()
    overrides = [f"cluster={target}", *OWN_ENV, "cluster.num_learners=2", "launch.name=trial-1"]
    dry_run(*overrides)
    here, there = compose(overrides)[0], compose(job_of("out")["arguments"])[0]
    assert there["env"]["kwargs"]["note"] == AWKWARD
    assert there.pop("run_dir") == job_of("out")["run_dir"]
    assert there == {key: value for key, value in here.items() if key not in ("launch", "run_dir")}
    printed = capsys.readouterr()
    assert KEY not in text_below("out") + printed.out + printed.err
    assert ("placeholder your-bucket" in printed.err) == (target != "slurm")


@pytest.mark.parametrize("target", ["aws", "gcp"])
def test_ray_accepts_the_cluster_file(target, capsys):
    from ray.autoscaler._private.util import prepare_config, validate_config

    dry_run(f"cluster={target}", "launch.ssh_cidr=198.51.100.7/32", *LARGE)
    config = prepare_config(load("cluster.yaml"))
    validate_config(config)
    kinds = config["available_node_types"]
    assert {name: kind["max_workers"] for name, kind in kinds.items()} == {"head": 0, "learners": 4, "runners": 13}
    assert (config["max_workers"], config["auth_mode"]) == (17, "token")
    assert [name for name, kind in kinds.items() if "spot" in json.dumps(kind).lower()] == ["runners"]
    identities = {name: str(kind["node_config"][IDENTITY[target]]) for name, kind in kinds.items()}
    assert [name for name, identity in identities.items() if "-head" in identity] == ["head"]
    everything = json.dumps(config) + capsys.readouterr().out + "".join(map(Path.read_text, Path("out").glob("*.yaml")))
    assert "0.0.0.0" not in everything
    assert "ray-wheels" not in everything  # Ray's default is a nightly
    assert "198.51.100.7/32" in everything


def test_ray_sets_up_no_key_or_account_in_a_gcp_project():
    from ray.autoscaler.sdk import bootstrap_config

    dry_run("cluster=gcp")
    config = bootstrap_config(load("cluster.yaml"), no_config_cache=True)  # with no credentials, and no client
    assert (config["provider"]["type"], config["auth"]["ssh_private_key"]) == (
        "gcp",
        str(Path("out/ssh-key").absolute()),
    )


@pytest.mark.parametrize(("target", "running"), [("aws", "raylet"), ("gcp", "python -m rlpipe.launch.warden watch")])
def test_a_machine_powers_off_once_neither_ray_nor_the_warden_runs(target, running):
    dry_run(f"cluster={target}")
    node = load("cluster.yaml")["available_node_types"]["runners"]["node_config"]
    if target == "aws":
        (script,) = yaml.safe_load(node["UserData"])["bootcmd"]
        assert node["InstanceInitiatedShutdownBehavior"] == "terminate"
    else:
        (script,) = (item["value"] for item in node["metadata"]["items"] if item["key"] == "startup-script")
    tools = {
        "systemd-run": 'shift; shift; echo "$@" >>processes; exec /bin/sh "$@"',
        "sleep": 'echo sleep >>events; [ "$1" = 5400 ] || /bin/sed -i 1d processes',
        "pgrep": 'if [ "$1" = -x ]; then /bin/grep -x "$2" processes; else /bin/grep "$2" processes; fi',
        "poweroff": "echo off >>events",
    }
    for name, text in tools.items():
        (Path.home() / name).write_text(f"#!/bin/sh\n{text}\n")
        (Path.home() / name).chmod(0o755)
    Path("processes").write_text(f"{running}\n" * 2)
    subprocess.run(["/bin/sh", "-c", script], env={"PATH": str(Path.home())}, check=True, timeout=10)
    assert Path("events").read_text().split() == ["sleep", "sleep", "sleep", "off"]


def test_a_worker_installs_once_and_can_install_again():
    from ray.autoscaler._private.util import prepare_config
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

    dry_run(*AWS, "launch.setup=[pwd]")
    config = prepare_config(load("cluster.yaml"))  # as `ray up` does, and the head's autoscaler once more
    commands = AutoscalingConfig(config, skip_content_hash=True).get_worker_setup_commands("runners")
    assert commands == config["head_setup_commands"]
    assert commands.count("pwd") == 1
    assert f"--managed-python --python 3.{sys.version_info.minor} " in " ".join(commands)  # uv lacks some patches

    # By a second round, python3 is that of the new environment, which has no pip.
    (uv := Path.home() / "rlpipe/uv/bin/uv").parent.mkdir(parents=True)
    uv.symlink_to("/usr/bin/true")
    for command in commands:
        subprocess.run(["bash", "-c", f"python3() {{ false; }}; {command}"], check=True)


@pytest.mark.parametrize(
    ("machine", "disk"),
    [("g2-standard-8", "pd-balanced"), ("a2-highgpu-1g", "pd-standard"), ("g4-standard-48", "hyperdisk-balanced")],
)
def test_a_gcp_machine_gets_a_disk_that_it_takes(machine, disk):
    dry_run("cluster=gcp", *(f"launch.learners.{key}" for key in (f"instance_type={machine}", "cpus=8", "gpus=1")))
    kinds = load("cluster.yaml")["available_node_types"]
    disks = [kind["node_config"]["disks"][0]["initializeParams"]["diskType"] for kind in kinds.values()]
    assert disks == [f"zones/us-central1-a/diskTypes/{name}" for name in ("pd-standard", disk, "pd-standard")]


def test_kuberays_nodes_offer_what_its_autoscaler_expects():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    dry_run("cluster=kubernetes")
    spec = load("rayjob.yaml")["spec"]["rayClusterSpec"]
    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": spec})
    offers = [kind["resources"] for kind in config["available_node_types"].values()]
    assert [(one["CPU"], one["GPU"], one.get("learner_CPU")) for one in offers] == [(0, 0, 1), (0, 1, 4), (5, 0, None)]
    (word,) = shlex.split(spec["workerGroupSpecs"][0]["rayStartParams"]["resources"])  # KubeRay adds no quotes
    assert json.loads(word) == {"learner_CPU": 4}
    dockerfile = Path("out/image/Dockerfile").read_text()
    assert f"ARG PYTHON=3.{sys.version_info.minor}\n" in dockerfile
    assert re.search("^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64", dockerfile, re.MULTILINE)  # GKE's driver


@pytest.mark.parametrize("memory_gb", [4, 16, 64, 1000])
def test_rays_object_store_fits_composes_shared_memory(memory_gb, monkeypatch):
    from ray._private import utils

    size = yaml.safe_load(read_template("docker/compose.yaml"))["services"]["learner"]["shm_size"]
    monkeypatch.setattr(utils, "get_shared_memory_bytes", lambda: int(size.removesuffix("gb")) * 2**30)
    assert utils.resolve_object_store_memory(memory_gb * 2**30) <= utils.get_shared_memory_bytes()


def test_the_aws_role_reaches_only_this_cluster_and_this_run():
    dry_run(*AWS, "launch.name=trial-1")
    (policy,) = load("stack.yaml")["Resources"]["HeadRole"]["Properties"]["Policies"]
    rules = {action: rule for rule in policy["PolicyDocument"]["Statement"] for action in _list(rule["Action"])}
    assert not [action for action in rules if "*" in action]
    assert "ec2:" not in json.dumps(load("stack.yaml")["Resources"]["WorkerRole"]["Properties"]["Policies"])
    assert [action for action, rule in rules.items() if rule["Resource"] == "*" and "Describe" not in action] == []
    assert rules["s3:PutObject"]["Resource"] == "arn:aws:s3:::results/trial-1/*"
    assert rules["ec2:TerminateInstances"]["Condition"] == {
        "StringEquals": {"aws:ResourceTag/ray-cluster-name": "trial-1"}
    }


def _list(value):
    return [value] if isinstance(value, str) else value


@pytest.mark.parametrize("from_a_checkout", [False, True])
def test_the_nodes_get_this_very_rlpipe_and_these_versions(from_a_checkout, monkeypatch):
    ours = metadata.distribution("rlpipe")
    if from_a_checkout:  # where `python -m` finds what setuptools left behind first
        Path("rlpipe.egg-info").mkdir()
        Path("rlpipe.egg-info/PKG-INFO").write_text(ours.read_text("METADATA") or ours.read_text("PKG-INFO"))
        Path("rlpipe.egg-info/entry_points.txt").write_text(ours.read_text("entry_points.txt"))
        monkeypatch.syspath_prepend(Path.cwd())
    dry_run(*AWS, "launch.pip=[pytest,'six>=1']")
    lines = Path("out/package/requirements.txt").read_text().split()
    pins = [f"ray[default,rllib]=={metadata.version('ray')}", f"pytest=={pytest.__version__}", "six>=1"]
    assert {*pins, f"torch=={metadata.version('torch').partition('+')[0]}"} <= {*lines}
    (wheel,) = Path("out/package").glob("*.whl")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target=site"]
    subprocess.run([*install, wheel], check=True)
    assert [one.requires for one in metadata.distributions(name="rlpipe", path=["site"])] == [ours.requires]
    for path in (
        "bin/rlpipe",
        "rlpipe/launch/entry.py",
        "rlpipe/conf/cluster/existing.yaml",
        "rlpipe/launchers/docker",
    ):
        assert Path("site", path).exists()


def test_code_travels_and_secrets_and_results_stay():
    travels = ["my_env.py", "maps/maze.txt", "pkg/outputs/__init__.py"]
    stays = [".env", "key.pem", "outputs/a.txt", "run/metrics.jsonl", "venv/pyvenv.cfg", "rlpipe/__init__.py"]
    for name in [*travels, *stays, "ignored/secret.txt", "data/big.bin"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("maps/loop").symlink_to("..")
    Path(".gitignore").write_text("ignored/\n")
    subprocess.run(["git", "init", "--quiet"], check=True)
    for _ in range(2):  # the second must not pack the first
        dry_run("cluster=kubernetes", "launch.exclude=[data]")
    archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(load("code.yaml")["binaryData"]["code.zip"])))
    assert {name for name in archive.namelist() if not name.endswith("/")} == {*travels}
    assert json.loads(load("code.yaml")["data"]["rlpipe-job.json"]) == job_of("out")

    Path("weights.bin").write_bytes(os.urandom(1_100_000))
    with pytest.raises(ConfigError, match=r"launch.exclude=\[weights.bin\]"):
        dry_run("cluster=kubernetes")


def test_a_sweep_sizes_the_cluster_for_its_trials():
    dry_run("-m", *AWS, "cluster.num_env_runners=15,31", "seed=0,1")
    kinds = load("cluster.yaml")["available_node_types"]
    assert (kinds["learners"]["max_workers"], kinds["runners"]["max_workers"]) == (4, 6)
    arguments = job_of("out")["arguments"]
    assert {"-m", "cluster.num_env_runners=15,31", "seed=0,1", "sweep.max_concurrent=4"} <= {*arguments}


def test_a_recipe_travels_and_may_hold_launch_settings(tmp_path_factory, monkeypatch):
    recipes = tmp_path_factory.mktemp("conf")
    (recipes / "experiment").mkdir()
    (recipes / "experiment/mine.yaml").write_text("# @package _global_\nseed: 7\nlaunch: {bucket: ours}\n")
    dry_run("--config-dir", str(recipes), "cluster=aws", "experiment=mine")
    option, folder, *overrides = job_of("out")["arguments"]
    monkeypatch.chdir("out/code")
    there = compose(overrides, folder)[0]
    assert (option, there["seed"], "launch" in there) == ("--config-dir", 7, False)
    assert there["run_dir"].startswith("s3://ours/")


def test_the_sbatch_script_quotes_its_paths(monkeypatch):
    (work_dir := Path("my work's $dir").absolute()).mkdir()
    monkeypatch.chdir(work_dir)
    dry_run("cluster=slurm", *LARGE, "launch.partition=gpu", "+launch.env.NOTE='a $b'")
    subprocess.run(["bash", "-n", "out/job.sbatch"], check=True)
    lines = Path("out/job.sbatch").read_text().splitlines()
    assert lines[0] == "#!/bin/bash"
    assert {f"#SBATCH --{o}" for o in ("nodes=7", "gres=gpu:1", "partition=gpu", "signal=B:USR1@180")} <= {*lines}
    assert {f"cd {shlex.quote(str(work_dir))} || exit 1", "export NOTE='a $b'"} <= {*lines}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "cluster=local has nothing to launch"),
        (["cluster=aws", "launch.ssh_cidr=198.51.100.7/32"], "launch.bucket is not set, and the results would vanish"),
        (["cluster=aws", "launch.bucket=b"], "launch.ssh_cidr is not set"),
        (["cluster=gcp", "launch.bucket=b"], "launch.project is not set"),
        (["--dry-run", "cluster=aws", "run_dir=/data/run"], "would vanish with the cluster"),
        (["cluster=existing", "--address=http://127.0.0.1:9", "run_dir=run"], "would vanish"),
        (["cluster=aws", "run_dir=gs://b/run"], "cannot keep results in gs://b/run"),
        ([*AWS, "launch.ssh_cidr=0.0.0.0/0"], "opens SSH to the world"),
        ([*AWS, "launch.runners.instance_type=c6i.4xlrage"], "(?s)unknown instance type.*Did you mean c6i.4xlarge"),
        ([*AWS, "launch.runners.min_nodes=3", "launch.runners.max_nodes=2"], "min_nodes=3 is above"),
        ([*AWS, "cluster.min_env_runners=99"], "min_env_runners is above"),
        ([*AWS, *LARGE, "launch.runners.max_nodes=2"], "needs 201 CPU"),
        ([*AWS, *LARGE, "launch.learners.max_nodes=3"], "launch.learners.max_nodes=3"),
        (["cluster=slurm", *LARGE, "launch.nodes.max_nodes=2"], "launch.nodes.max_nodes=2"),
        ([*AWS, "launch.learners.instance_type=m6i.2xlarge"], r"1 GPU\(s\), and m6i.2xlarge has 8 and 0"),
        ([*AWS, "replay.capacity=2e9"], "the replay needs .* g5.2xlarge has 32 GB"),
        ([*AWS, "env=gym", "env.id=CartPol-v1"], "CartPol"),
        ([*AWS, "cluster.num_env_runners=auto"], "Give a number"),
        ([*AWS, "init_from=outputs/run"], "which the cluster cannot read"),
        ([*AWS, "init_from=gs://bucket/run"], "no credentials for init_from"),
        ([*AWS, "+launch.env.WANDB_API_KEY=k"], "must not hold a secret"),
        ([*AWS, "+launch.env.RLPIPE_REDIS_PASSWORD=k"], "must not hold a secret"),
        (["cluster=slurm", "+launch.pip=[six]"], "installs nothing"),
        ([*AWS, "launch.name=My_Run"], "launch.name"),
        (["-m", *AWS, "launch.region=us-east-1,us-west-2"], "share one cluster"),
        (AWS, "ssh is not installed"),
        (["cluster=gcp", "launch.project=p", *AWS[1:]], "gcloud is not installed"),
        (["cluster=kubernetes", "launch.image=i", "launch.bucket=b"], "kubectl is not installed"),
        (["cluster=slurm"], "sbatch is not installed"),
        (["status", "."], "holds no readable launch.json"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_created(arguments, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ConfigError, match=message):
        main([*arguments, *(["--yes"] if "status" not in arguments else [])])
    assert not list(Path().iterdir())


def test_missing_aws_credentials_are_named(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setattr("shutil.which", lambda tool: tool)
    with pytest.raises(ConfigError, match="Unable to locate credentials\nSet up credentials"):
        main([*AWS, "--yes"])


def test_no_file_of_the_users_is_replaced_and_placeholders_are_never_started():
    Path("out/code").mkdir(parents=True)
    with pytest.raises(ConfigError, match="the launcher would replace it"):
        dry_run("cluster=aws")
    Path("out/code").rmdir()
    dry_run("cluster=aws")
    with pytest.raises(ConfigError, match="wrote a placeholder for launch.bucket"):
        main(["up", "out", "--yes"])


def test_the_rehearsal_settles_a_game_as_the_cluster_will(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    dry_run("cluster=aws", "env=pettingzoo", "env._target_=tiny_games.Tag", "evaluation.opponent=tiny_games.cheat")
    assert "evaluation.opponent=tiny_games.cheat" in capsys.readouterr().out
