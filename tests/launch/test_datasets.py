import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from launching import job_of
from logs import Valve, log_the_valve, write_logs

from rlpipe.cli.commands.launch import main
from rlpipe.launch import datasets
from rlpipe.launch.plan import Plan
from rlpipe.runtime.ray import shipping
from rlpipe.sources.dataset import Logs
from rlpipe.spec.errors import ConfigError

ROW_BYTES = 16 + 4 + 4 + 4 + 1 + 10  # A row holds links, an observation, an action, a reward, flags and a priority.
IQL = ["algorithm=iql", "env=none", "network.hidden=[8]"]
EXISTING = ["cluster=existing", "--address=http://127.0.0.1:9", "run_dir=/results/run"]


@pytest.fixture(autouse=True)
def _plant(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delenv("MINARI_DATASETS_PATH", raising=False)
    log_the_valve(count=100)


def dry_run(*arguments):
    main(["--dry-run", "--out", "out", *arguments])
    return Plan.load(Path("out"))


def move_to(place):
    (place := Path(place).expanduser()).parent.mkdir(parents=True, exist_ok=True)
    shutil.move("plant", place)


@pytest.mark.parametrize(
    ("cluster", "place", "name", "cause"),
    [
        (["cluster=aws"], "~/plant", "{home}/plant", "that path leads out of the copy"),
        (["cluster=aws"], "logs/plant", "{here}/logs/plant", "that path leads out of the copy"),
        (["cluster=gcp"], "outputs/c", "outputs/c", "never uploaded, such as outputs/"),
        (["cluster=kubernetes"], "ignored/c", "ignored/c", r"ignored is left out of the upload \(ignored by git\)"),
        (["cluster=aws", "launch.exclude=[*.hdf5]"], "c", "c", r"c/data/main_data.hdf5 .* \(in launch.exclude\)"),
        (["cluster=gcp"], "~/.minari/datasets/tank/c-v0", "tank/c-v0", "it is a Minari id"),
        (["cluster=aws", "+launch.env.MINARI_DATASETS_PATH=/sets"], "~/plant", "{home}/plant", "leads out"),
    ],
)
def test_a_dataset_that_would_not_reach_the_nodes_is_refused(cluster, place, name, cause):
    move_to(place)
    Path(".gitignore").write_text("ignored/\n")
    with pytest.raises(ConfigError, match=f"data.path=.* would not reach the cluster, because .*{cause}"):
        dry_run(*cluster, *IQL, f"data.path={name.format(home=Path.home(), here=Path.cwd())}")
    assert not Path("out").exists()


def test_an_existing_cluster_may_have_the_dataset_on_shared_storage():
    move_to("~/plant")
    assert dry_run(*EXISTING, *IQL, f"data.path={Path.home()}/plant").datasets == ()


def test_demonstrations_must_reach_the_nodes_and_count_beside_the_replay():
    sac = ["cluster=kubernetes", "algorithm=sac", "env=gym", "env.id=null", "env._target_=logs.Valve"]
    shutil.rmtree("plant")
    write_logs(np.zeros((200, 1)), np.ones((100, 1)), [1] * 100, [1] * 100, [True] * 100, Valve.action_space)
    sac += ["replay.demonstrations=plant", "network.hidden=[8]"]
    with pytest.raises(ConfigError, match="replay.demonstrations=plant would not reach the cluster"):
        dry_run(*sac, "launch.exclude=[plant]")
    with pytest.raises(ConfigError, match="the replay and the demonstrations need"):
        dry_run(*sac, "launch.learners.memory_gb=0.001")


def test_the_nodes_find_a_dataset_by_either_cure(monkeypatch):
    assert dry_run("cluster=aws", *IQL, "data.path=./plant").datasets == ("plant",)
    assert Logs("data.path", "plant", "out/code").size() == (100, 100)
    assert Path("out/code/plant/data/main_data.hdf5").is_file()

    move_to("~/.minari/datasets/plant")
    nodes = Path.home() / "nodes"
    plan = dry_run("cluster=aws", *IQL, "data.path=plant", f"+launch.env.MINARI_DATASETS_PATH={nodes}")
    assert (plan.datasets, Path("out/code/plant").exists()) == ((), False)
    shutil.move(Path.home() / ".minari/datasets", nodes)
    monkeypatch.setenv("MINARI_DATASETS_PATH", plan.settings["env"]["MINARI_DATASETS_PATH"])
    assert Logs("data.path", "plant", "out/code").size() == (100, 100)
    dry_run("cluster=aws", *IQL, f"data.path={nodes}/plant", f"+launch.env.MINARI_DATASETS_PATH={nodes}")
    dry_run("cluster=slurm", *IQL, f"data.path={nodes}/plant")


@pytest.mark.parametrize("target", ["aws", "kubernetes"])
def test_the_advice_on_a_large_upload_never_leaves_out_the_dataset(target, monkeypatch):
    if target == "aws":
        monkeypatch.setattr(shipping, "MOST_BYTES", 1_000_000)
    move_to("sets/plant")
    Path("sets/plant/data/more.bin").write_bytes(os.urandom(3_000_000))
    with pytest.raises(ConfigError, match="the dataset sets/plant is its largest part.\nKeep the dataset on") as error:
        dry_run(f"cluster={target}", *IQL, "data.path=sets/plant")
    assert "exclude" not in str(error.value)
    shutil.move("sets/plant/data/more.bin", "sets")
    with pytest.raises(ConfigError, match=r"launch.exclude=\[sets/more.bin\]"):
        dry_run(f"cluster={target}", *IQL, "data.path=sets/plant")


@pytest.mark.parametrize(
    ("overrides", "machines"),
    [
        (["cluster=aws"], {"learners": (1, 8)}),
        (["cluster=gcp", "cluster.num_env_runners=auto"], {"learners": (1, 8)}),
        (["cluster=kubernetes"], {"learners": (1, 5)}),
        (["cluster=slurm"], {"nodes": (1, 5)}),
        (["cluster=aws", "-m", "seed=0,1"], {"learners": (2, 8)}),
        (["cluster=aws", "cluster.num_threads_per_learner=8"], {"learners": (1, 8), "runners": (1, 16)}),
    ],
)
def test_a_run_from_a_dataset_gets_machines_for_its_learner_and_evaluator_only(overrides, machines):
    plan = dry_run(*overrides, *IQL, "data.path=plant", "replay.capacity=2e9")
    assert {group.name: (group.max_nodes, group.cpus) for group in plan.groups if group.name != "head"} == machines
    assert "cluster.num_env_runners=14" not in job_of("out")["arguments"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster=aws"], "the dataset needs 50.0 GB on a learner's node, and g5.2xlarge has 32 GB"),
        (["cluster=slurm", "launch.nodes.memory_gb=49"], "the dataset needs 50.0 GB"),
        (["cluster=kubernetes", "launch.learners.memory_gb=50"], "the head needs 20.0 GB .* has 8 GB"),
    ],
)
def test_the_memory_follows_from_the_dataset(overrides, message, monkeypatch):
    measure = datasets.size_in_memory

    def enlarged(job):
        assert measure(job) == 200 * ROW_BYTES  # Each of the 100 episodes has one step and a final row.
        return 10 * 2**30

    monkeypatch.setattr(datasets, "size_in_memory", enlarged)
    with pytest.raises(ConfigError, match=message):
        dry_run(*overrides, *IQL, "data.path=plant")
