import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlpipe.config.compose import compose
from rlpipe.launch.machines import MACHINES
from rlpipe.launch.settings import parse_settings
from rlpipe.launch.sizing import Demand, Worker, lay_out
from rlpipe.spec.errors import ConfigError

DEFAULTS = {name: compose([f"cluster={name}"])[0]["launch"] for name in ("aws", "kubernetes", "slurm")}


def trial(runners, learners=1, gpus=1, threads=4, runner_gpus=0):
    return Demand([Worker(gpus, threads)] * learners, [Worker(runner_gpus, 1)] * runners + [Worker(0, 1)], 0)


def layout(target, trials, at_once=1, **groups):
    values = DEFAULTS[target] | {name: DEFAULTS[target][name] | keys for name, keys in groups.items()}
    laid, at_once = lay_out(parse_settings(values), trials, at_once)
    return {group.name: (group.max_nodes, group.cpus, group.gpus) for group in laid if group.name != "head"}, at_once


def test_node_counts_follow_from_the_job():
    assert layout("aws", [trial(200, 4)])[0] == {"learners": (4, 8, 1), "runners": (13, 16, 0)}
    four_gpus = {"instance_type": "g5.12xlarge"}
    assert layout("aws", [trial(200, 4)], learners=four_gpus)[0]["learners"] == (1, 48, 4)
    assert layout("kubernetes", [trial(200, 4)])[0] == {"learners": (4, 4, 1), "runners": (41, 5, 0)}


def test_a_learner_without_a_gpu_gets_no_gpu_machine():
    assert layout("aws", [trial(12, gpus=0)])[0] == {"runners": (2, 16, 0)}  # 12 + 1 + 4 CPUs


def test_a_fraction_of_a_gpu_lies_on_one_device():
    four_gpus = {"instance_type": "g5.12xlarge"}
    assert layout("aws", [trial(1, 6, gpus=0.6)], learners=four_gpus)[0]["learners"][0] == 2  # although 3.6 < 4
    assert layout("aws", [trial(1, 8, gpus=0.5)], learners=four_gpus)[0]["learners"][0] == 1


def test_a_cap_counts_the_cpus_beside_the_learner():
    assert layout("aws", [trial(19)], runners={"max_nodes": 1})[0]["runners"][0] == 1  # 16, and 4 beside the learner
    with pytest.raises(ConfigError, match=r"takes 2 node\(s\), and launch.runners.max_nodes=1"):
        layout("aws", [trial(20)], runners={"max_nodes": 1})


def test_a_cap_lowers_the_trials_that_run_at_once():
    assert layout("aws", [trial(15)], 6) == ({"learners": (6, 8, 1), "runners": (6, 16, 0)}, 6)
    assert layout("aws", [trial(15)], 6, learners={"max_nodes": 2}) == (
        {"learners": (2, 8, 1), "runners": (2, 16, 0)},
        2,
    )


@pytest.mark.parametrize(
    ("trials", "groups", "kept"),
    [
        ([trial(14)], {}, 4),
        ([trial(14), trial(14, threads=6)], {}, 6),
        ([trial(14, 2, gpus=0.25, threads=3)], {}, 6),
        ([trial(19)], {"runners": {"max_nodes": 1}}, 4),
        # The second node has one learner, and the runners need all of its other CPUs.
        ([trial(75, 5)], {"runners": {"max_nodes": 0}, "learners": {"instance_type": "g5.12xlarge"}}, 0),
        ([trial(14, gpus=0)], {"learners": {"instance_type": "c6i.2xlarge"}}, 0),
    ],
)
def test_a_gpu_node_keeps_cpus_for_its_learners(trials, groups, kept):
    values = DEFAULTS["aws"] | {name: DEFAULTS["aws"][name] | keys for name, keys in groups.items()}
    assert lay_out(parse_settings(values), trials, len(trials))[0][1].learner_cpus == kept


def test_slurm_asks_for_what_the_job_fills():
    assert layout("slurm", [trial(2, gpus=0, threads=1)])[0] == {"nodes": (1, 4, 0)}
    assert layout("slurm", [trial(200, 4)])[0] == {"nodes": (7, 31, 1)}  # 217 CPUs


@settings(max_examples=40, deadline=None, database=None)
@given(st.sampled_from(list(DEFAULTS)), st.integers(1, 300), st.integers(1, 8), st.sampled_from([0, 0.25, 1]))
def test_the_machines_hold_the_job(target, runners, learners, gpus):
    groups = layout(target, [trial(runners, learners, gpus)])[0].values()
    assert sum(count * cpus for count, cpus, _ in groups) >= runners + 1 + 4 * learners
    assert sum(count * own for count, _, own in groups) >= learners * gpus


def test_aws_sizes_agree_with_motos_copy_of_the_catalogue():
    from moto.ec2.models.instance_types import INSTANCE_TYPES

    for name, machine in MACHINES["aws"].items():
        real = INSTANCE_TYPES[name]
        gpus = sum(kind["Count"] for kind in real.get("GpuInfo", {}).get("Gpus", []))
        assert machine == (real["VCpuInfo"]["DefaultVCpus"], gpus, real["MemoryInfo"]["SizeInMiB"] / 1024), name
